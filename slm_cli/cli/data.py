"""The data commands."""

import typer

commands = typer.Typer()
