import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")
torch.set_num_threads(1)
