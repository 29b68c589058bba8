"""What modelyard needs of the machine: processes, threads, tasks, disks and GPUs."""
