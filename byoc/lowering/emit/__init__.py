"""From fusion groups to kernels of the loop IR: all that CPUs and GPUs share."""
