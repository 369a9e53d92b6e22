"""Runs a `StepPlan` on the device: eagerly, compiled or captured."""
