"""From regions of the graph IR to kernels of the loop IR: fusion, and each machine's schedules."""
