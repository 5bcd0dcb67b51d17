"""Trainer, Accelerate, Lightning and DeepSpeed. `./dev test-trainer` installs them."""

import importlib.util
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from backends import GLOO_ON_LOOPBACK, assert_trains_as_on_gloo, needs_torch, shared_folder
from harness import on_ranks
from recipes import assert_ran_on_roundel_as_on_gloo, run_recipes


def needs(*packages):
    return pytest.mark.skipif(
        not all(map(importlib.util.find_spec, packages)),
        reason=f"{' or '.join(packages)} is not installed; ./dev test-trainer runs this",
    )


@needs_torch("2.2", "Accelerate on CPUs")
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("trainer", marks=needs("accelerate", "transformers")),
        *(pytest.param(n, marks=needs(n)) for n in ("accelerate", "lightning", "deepspeed")),
    ],
)
def test_the_recipe_gives_gloos_weights(name, tmp_path):
    run_recipes([name], tmp_path, timeout=280)
    assert_ran_on_roundel_as_on_gloo(name, tmp_path)


@needs("accelerate", "transformers")
@on_ranks(2, transports=("shm",), settings=GLOO_ON_LOOPBACK, timeout=280)
def test_trainer():
    import transformers
    from accelerate.state import AcceleratorState

    def train():
        config = transformers.GPT2Config(
            vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=2
        )
        model = transformers.GPT2LMHeadModel(config)
        texts = torch.randint(32, (48, 8), generator=torch.Generator().manual_seed(0))
        examples = [{"input_ids": text, "labels": text} for text in texts]
        # Accelerate writes to the environment, and cannot pick the CPU itself on PyTorch 2.1.
        with shared_folder() as folder, mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"):
            arguments = transformers.TrainingArguments(
                folder,
                use_cpu=True,
                num_train_epochs=2,
                learning_rate=0.01,
                per_device_train_batch_size=4,
                gradient_accumulation_steps=2,
                report_to="none",
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(model, arguments, train_dataset=examples)
            # After an evaluation, some releases would train without DDP, on any backend.
            assert trainer.train().global_step == 6
            assert trainer.model_wrapped.process_group is dist.group.WORLD
            after = trainer.evaluate(examples)["eval_loss"]
        AcceleratorState._reset_state(reset_partial_state=True)
        assert after < math.log(config.vocab_size)
        return model.state_dict(), after

    assert_trains_as_on_gloo(train, rtol=0, atol=0)
