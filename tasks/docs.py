"""Builds the manual as a site, and generates its reference."""

import nox

from tasks.environment import PYTHON, install_groups, install_product, run


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into build/site/. `serve` shows it on localhost instead. Other arguments go to MkDocs."""
    install_groups(session, "docs")
    verb = [] if session.posargs[:1] == ["serve"] else ["build"]
    run(session, PYTHON, "-m", "mkdocs", *verb, *session.posargs)


@nox.session
def reference(session: nox.Session) -> None:
    """Write the reference of the config, the commands and the API from the code."""
    install_product(session)
    run(session, PYTHON, "-m", "tasks.reference")
