"""Feeds PyTorch from an NFS server, with no mount.

python data_loader.py nfs://server/data/samples
"""

import sys

import fsspec
import torch
from torch.utils.data import DataLoader, Dataset

SHAPE = (3, 32, 32)


class Samples(Dataset[torch.Tensor]):  # type: ignore[misc,unused-ignore]
    """One tensor in each file of a folder. Each worker connects by itself when it first reads."""

    def __init__(self, url: str) -> None:
        self.fs, folder = fsspec.url_to_fs(url)
        self.paths: list[str] = self.fs.find(folder)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        """A whole batch in one call: its files are read side by side, straight into the tensor."""
        batch = torch.empty(len(indices), *SHAPE)
        ranges = [(self.paths[index], 0, row) for index, row in zip(indices, batch, strict=True)]
        if any(count != batch[0].nbytes for count in self.fs.read_ranges_into(ranges)):
            raise ValueError("a sample's file is too short")
        return list(batch)


def make_samples(url: str, count: int) -> None:
    fs, folder = fsspec.url_to_fs(url)
    if not fs.exists(folder):
        fs.makedirs(folder)
        fs.pipe({f"{folder}/{n:06}": torch.full(SHAPE, float(n)) for n in range(count)})


if __name__ == "__main__":
    make_samples(sys.argv[1], 1000)
    loader = DataLoader(Samples(sys.argv[1]), batch_size=50, shuffle=True, num_workers=4)
    for epoch in range(2):
        means = torch.cat([batch.mean(dim=(1, 2, 3)) for batch in loader])
        print(f"epoch {epoch}: {len(means)} samples, whose mean is {means.mean():.1f}")
