"""The training loop, shared by source training and every adaptation method."""
