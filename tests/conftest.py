import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported

settings.register_profile("lensx", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("lensx")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
