"""What spcore knows of DDP, FSDP2 and DeepSpeed. None of them is imported unless the user has imported it."""
