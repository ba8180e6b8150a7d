import click


@click.command()
def soak() -> None:
    pass
