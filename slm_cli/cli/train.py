"""The train commands."""

import typer

commands = typer.Typer()
