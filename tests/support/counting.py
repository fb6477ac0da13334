"""A data set that counts its reads."""

from helpers import bright_or_dark
from torch.utils.data import Dataset

X, Y = bright_or_dark()


class Counting(Dataset):
    def __init__(self, noise=lambda: 0.0):
        self.noise, self.reads = noise, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.reads += 1
        return (X[row] + self.noise()).numpy(), int(Y[row])
