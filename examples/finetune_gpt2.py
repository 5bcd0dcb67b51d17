"""Fine-tunes distilgpt2 on the paragraphs of a text file.

    pip install transformers
    roundel run -np 2 python examples/finetune_gpt2.py book.txt --output tuned

The model, about 350 MB, is downloaded on the first run.
"""

import argparse
import re
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import roundel.torch as hvd

MODEL = "distilbert/distilgpt2"
# The target that cross_entropy ignores.
PADDING = -100


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch", type=positive, default=2, help="sequences per rank and step")
    parser.add_argument("--length", type=positive, default=128, help="most tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--compression", choices=["none", "fp16", "bf16", "int8"], default="none")
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    arguments = parser.parse_args()
    if not 2 <= arguments.length <= 1024:
        parser.error("--length must be from 2 to 1024")
    return arguments


def read(path):
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text") from None


def split(text, tokenizer, arguments):
    """The sequences to train on, and one batch for each rank that is held out."""
    paragraphs = [" ".join(lines.split()) for lines in re.split(r"\n\s*\n", text)]
    sequences = [
        piece
        for tokens in tokenizer(paragraphs, verbose=False)["input_ids"]
        for piece in torch.tensor(tokens).split(arguments.length)
        if len(piece) > 1
    ]
    per_step = arguments.batch * hvd.size()
    if len(sequences) < 2 * per_step:
        raise SystemExit(
            f"{arguments.text} is too short: it makes {len(sequences)} sequences, and {hvd.size()} "
            f"ranks need {2 * per_step}; use more text, or a smaller --batch or --length"
        )
    return sequences[:-per_step], sequences[-per_step:]


def loss_of(model, batch):
    """Return the mean loss over this rank's tokens, and their number, which differs by rank."""
    own = batch[hvd.rank() :: hvd.size()]
    tokens = pad_sequence(own, batch_first=True, padding_value=PADDING).to(model.device)
    logits = model(tokens.clamp(min=0), attention_mask=tokens != PADDING, use_cache=False).logits
    targets = tokens[:, 1:].flatten()
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets)
    return loss, (targets != PADDING).sum()


def mean_over_all_tokens(loss, count):
    total, tokens = hvd.allreduce(torch.stack([loss.detach() * count, count]), name="loss")
    return (total / tokens).item()


@torch.no_grad()
def evaluate(model, batch):
    return mean_over_all_tokens(*loss_of(model.eval(), batch))


def say(text):
    if hvd.rank() == 0:
        print(text, flush=True)


def main():
    arguments = parse_arguments()
    text = read(arguments.text)
    logging.disable_progress_bar()
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available() and hvd.cuda_built():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    train, held_out = split(text, tokenizer, arguments)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    compression = getattr(hvd.Compression, arguments.compression)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)

    say(f"held-out loss before: {evaluate(model, held_out):.3f}")
    sampler = torch.Generator().manual_seed(0)  # The same batches on every rank,
    torch.manual_seed(hvd.rank())  # and different dropout.
    model.train()
    for step in range(1, arguments.steps + 1):
        rows = torch.randperm(len(train), generator=sampler)[: len(held_out)]
        optimizer.zero_grad()
        loss, count = loss_of(model, [train[row] for row in rows])
        # Without this, a rank with few tokens would count as much as one with many.
        optimizer.set_batch_weight(count)
        loss.backward()
        # The gradients are already averaged, so every rank clips them alike.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        say(f"step {step}/{arguments.steps}: loss {mean_over_all_tokens(loss, count):.3f}")
    say(f"held-out loss after: {evaluate(model, held_out):.3f}")

    if arguments.output and hvd.rank() == 0:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
