import io
from contextlib import redirect_stdout

from rich.console import Console

from stageloom.trainer._log import log, show_log
from stageloom.trainer._train.callbacks.display import Display


def shown(*, terminal):
    show_log()
    with redirect_stdout(io.StringIO()) as output:
        _show(output, terminal)
    return output.getvalue()


def _show(output, terminal):
    display = Display(
        100, "tokens", Console(file=output, force_terminal=terminal, width=100, _environ={"TERM": "xterm"})
    )
    log.info("[bold]a\x1b[2J.txt")
    for step in range(1, 101):
        metrics = {"step": step, "loss": 2.5, "step_seconds": 2, "tokens_per_second": 12_345}
        display.show(metrics | ({"held_out_loss": 2.75} if step == 50 else {}))
    display.close()


def test_a_log_gets_a_few_plain_lines():
    lines = shown(terminal=False).splitlines()
    assert lines[:2] == ["[bold]a\\x1b[2J.txt", "step   1/100  loss 2.5000  12,345 tokens/s  0:03:18 left"]
    assert len(lines) < 10
    assert any(line.endswith("held-out loss 2.7500") for line in lines)
    assert lines[-1].startswith("step 100/100")


def test_a_terminal_gets_a_bar_and_its_cursor_back():
    text = shown(terminal=True)
    assert "━" in text
    assert "loss 2.5000  12,345 tokens/s  0:03:18 left" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")
