"""Saves a model to an NFS server and loads it again, in both of PyTorch's ways.

python checkpoint.py nfs://server/data/checkpoints
"""

import sys

import fsspec
import torch
import torch.distributed.checkpoint as dcp


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.Linear(2048, 10))


def check(way: str, model: torch.nn.Module, saved: torch.nn.Module) -> None:
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    print(f"{way}: the model came back equal")


def main(url: str) -> None:
    fs, folder = fsspec.url_to_fs(url)
    fs.makedirs(folder, exist_ok=True)
    saved = make_model()

    # In a transaction the file gets its name once it is whole, so a crash leaves the old one.
    with fs.transaction, fs.open(f"{folder}/model.pt", "wb") as file:
        torch.save(saved.state_dict(), file)
    model = make_model()
    with fs.open(f"{folder}/model.pt") as file:
        model.load_state_dict(torch.load(file))
    check("torch.save", model, saved)

    # Each rank of a distributed job would write its own shard.
    sharded = fs.unstrip_protocol(f"{folder}/sharded")
    dcp.save(saved.state_dict(), checkpoint_id=sharded)
    model = make_model()
    dcp.load(model.state_dict(), checkpoint_id=sharded)
    check("torch.distributed.checkpoint", model, saved)


if __name__ == "__main__":
    main(sys.argv[1])
