"""The checkpoints commands."""

import typer

commands = typer.Typer()
