"""The step loop: scheduler, model runner and sampler."""
