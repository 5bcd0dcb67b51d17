"""Trains a small CNN on scikit-learn's handwritten digits.

    roundel run -np 2 python examples/digits.py

It fails if the test accuracy is under 97%.
"""

import argparse

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import roundel.torch as hvd

BATCH = 64  # Over all ranks.
TARGET = 0.97


def load(device):
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, device=device)
    train, test = train_test_split(range(len(labels)), random_state=0, stratify=digits.target)
    return (images[train], labels[train]), (images[test], labels[test])


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def train_epoch(model, optimizer, scheduler, images, labels, epoch):
    """Returns the mean loss over all ranks."""
    # All ranks shuffle alike, and each takes its own rows of every batch.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
    losses = []
    for rows in order[: len(order) // BATCH * BATCH].split(BATCH):
        own = rows[hvd.rank() :: hvd.size()]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[own]), labels[own])
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
    return hvd.allreduce(torch.stack(losses).mean(), name="loss").item()


@torch.no_grad()
def accuracy_of(model, images, labels):
    own = slice(hvd.rank(), None, hvd.size())
    correct = (model(images[own]).argmax(1) == labels[own]).sum()
    return hvd.allreduce(correct, name="correct", op=hvd.Sum).item() / len(labels)


class Bar(BarColumn):
    """Without colours, rich leaves the rest of a bar blank. This marks where it ends."""

    def render(self, task):
        done = round(self.bar_width * task.percentage / 100)
        return "[" + "=" * done + "." * (self.bar_width - done) + "]"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--compression", choices=["none", "fp16", "bf16", "int8"], default="none")
    arguments = parser.parse_args()
    epochs, compression = arguments.epochs, getattr(hvd.Compression, arguments.compression)
    if epochs < 1:
        parser.error("--epochs must be at least 1")

    hvd.init()
    if hvd.size() > BATCH:
        parser.error(f"a batch of {BATCH} cannot be shared by {hvd.size()} ranks")
    device = torch.device("cpu")
    if torch.cuda.is_available() and hvd.cuda_built():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    train, test = load(device)

    torch.manual_seed(0)
    model = make_model().to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    steps = epochs * (len(train[1]) // BATCH)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)

    # The launcher passes on whole lines, so the bar is printed anew and not redrawn.
    console = Console(quiet=hvd.rank() != 0, highlight=False)
    console.print(f"Training on {len(train[1])} digits with {hvd.size()} ranks ({device.type})")
    progress = Progress(
        "epoch",
        MofNCompleteColumn(),
        Bar(20),
        "loss {task.fields[loss]:.4f}  test {task.fields[accuracy]:6.1%}",
        TimeElapsedColumn(),
    )
    task = progress.add_task("train", total=epochs)
    for epoch in range(epochs):
        loss = train_epoch(model, optimizer, scheduler, *train, epoch)
        accuracy = accuracy_of(model, *test)
        progress.update(task, advance=1, loss=loss, accuracy=accuracy)
        console.print(progress)

    console.print(f"Test accuracy: {accuracy:.2%} of {len(test[1])} digits")
    if accuracy < TARGET and hvd.rank() == 0:
        raise SystemExit(f"That is under the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
