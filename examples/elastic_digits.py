"""Trains the CNN of digits.py on whatever ranks there are.

    roundel run -np 4 --min-np 2 python examples/elastic_digits.py

Kill any of the processes that it names while it runs. It fails if the test accuracy is under 97%.
"""

import argparse
import os

import torch
from digits import BATCH, TARGET, accuracy_of, load, make_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundel.torch as hvd


def learning_rate(progress):
    """It follows the fraction of samples done, since the step count depends on the job's size."""
    return 0.01 * min(0.04 + progress / 0.3, (1 - progress) / 0.7)


@hvd.elastic.run
def train(state, dataset, test, epochs):
    """It is called again after each change of ranks, so it reads its position from `state`."""
    processes = hvd.allgather_object(os.getpid())
    if hvd.rank() == 0:
        done = state.sampler.processed_num
        print(f"Going on from epoch {state.epoch + 1}, sample {done}, in the processes {processes}")
    share = max(1, BATCH // hvd.size())
    loader = DataLoader(dataset, share, sampler=state.sampler)

    while state.epoch < epochs:
        state.sampler.set_epoch(state.epoch)
        for index, (images, labels) in enumerate(loader):
            progress = (state.epoch + state.sampler.processed_num / len(dataset)) / epochs
            state.optimizer.param_groups[0]["lr"] = learning_rate(progress)
            state.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(state.model(images), labels, reduction="sum")
            (loss / share).backward()  # An epoch's short last batch counts for less.
            state.optimizer.step()
            state.sampler.record_batch(index, len(labels))
            state.commit()
        state.accuracy = accuracy_of(state.model, *test)
        state.epoch += 1
        if hvd.rank() == 0:
            print(f"epoch {state.epoch}/{epochs}  test {state.accuracy:6.1%}  {hvd.size()} ranks")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")

    # Do slow set-up before `init`, since from then on the other ranks wait for this one.
    device = torch.device("cpu")
    if torch.cuda.is_available() and hvd.cuda_built():
        slot = int(os.environ.get("ROUNDEL_SLOT") or os.environ.get("LOCAL_RANK") or 0)
        device = torch.device("cuda", slot % torch.cuda.device_count())
        torch.cuda.set_device(device)
    samples, test = load(device)
    dataset = TensorDataset(*samples)
    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    sampler = hvd.elastic.ElasticSampler(dataset)
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, accuracy=0.0)
    train(state, dataset, test, epochs)

    if hvd.rank() == 0:
        print(f"Test accuracy: {state.accuracy:.2%} of {len(test[1])} digits")
        if state.accuracy < TARGET:
            raise SystemExit(f"That is under the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
