"""A training step on a small random model, and a batch for it."""

import numpy as np
import torch

from slm_cli.arch.tensors import tensor_table
from slm_cli.data.windows import Batch
from slm_cli.model.transformer import Transformer
from slm_cli.recipe import Recipe, TrainSection
from slm_cli.train.distributed import World
from slm_cli.train.hyperparameters import choose_hyperparameters
from slm_cli.train.optim import Optimizer
from slm_cli.train.step import TrainStep
from slm_cli.train.tasks import LanguageModelling
from tests.models import random_weights, small_config


def train_step(name="smolgpt", micro_batch=8, dtype=torch.float32, device="cpu", **settings):
    config, world = small_config(name), World(torch.device(device))
    model = Transformer.from_weights(config, random_weights(config), device).train()
    recipe = Recipe("x", train=TrainSection(steps=10, batch_tokens=8 * 12, **settings))
    hparams = choose_hyperparameters(recipe, config, 12)
    optimizer = Optimizer(dict(model.named_parameters()), tensor_table(config), hparams, dtype, world)
    return TrainStep(model, LanguageModelling(dtype, 40), optimizer, world, micro_batch)


def batch():
    ids = np.random.default_rng(0).integers(0, 257, (8, 13))
    targets = np.where(np.arange(12) < np.arange(8)[:, None], ids[:, 1:], -100)  # 0 to 7 targets a row
    return Batch(ids[:, :-1].copy(), targets, None)


def gradients(subject):
    subject.backward(subject.micro_batches(batch()), subject.task.count(batch()))
    return torch.cat([parameter.grad.flatten().cpu() for parameter in subject.model.parameters()])


def distance(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()
