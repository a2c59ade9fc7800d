"""The generate commands."""

import typer

commands = typer.Typer()
