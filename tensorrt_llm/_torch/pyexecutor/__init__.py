"""The step loop: requests, their sequences, and the scheduler that plans each step."""
