"""Tasks of the GPU simulators, by name. Each module has `make(task, num_envs, device, ...)`."""
