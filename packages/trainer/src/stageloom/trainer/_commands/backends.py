"""`stageloom backends`."""

import typer


def backends() -> None:
    """Show the installed backends, and which one a run would use.

    Set STAGELOOM_BACKEND to choose one yourself.

    \b
    Example:
      STAGELOOM_BACKEND=cpu stageloom backends
    """
    from stageloom.core._internal import backend_states, choose_backend

    states = backend_states()
    width = max((len(state.name) for state in states), default=0)
    for state in states:
        detail = f"unavailable  {state.problem}" if state.problem else f"ready        {state.description}"
        typer.echo(f"{state.name:<{width}}  {detail}")
    choice = choose_backend()
    typer.echo(f"\nA run would use {choice.backend.name}: {choice.reason}")
