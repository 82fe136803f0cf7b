"""What spcore knows of DDP, FSDP2, DeepSpeed and offloading. It imports none that the user has not."""
