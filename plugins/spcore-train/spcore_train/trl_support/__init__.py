"""What TRL's trainers need beyond a group that acts as one device. TRL is imported only once it is in use."""
