import torch

# The models are tiny, and ranks are forked from this process: more threads would only contend.
torch.set_num_threads(1)
