import io
from contextlib import redirect_stdout

from rich.console import Console

from stageloom.trainer._log import log, show_log
from stageloom.trainer._train.callbacks.display import Display

FIGURES = "loss 2.5000  lr 3.00e-04  grad norm 0.5  epoch 0.025  12,345 tokens/s  MFU 41.2%"
HELD_OUT_MIX = {"held_out_loss": 2, "held_out_nll_loss": 4, "held_out_loss/web": 1, "held_out_loss/books": 3}


def shown(*, terminal):
    show_log()
    with redirect_stdout(io.StringIO()) as output:
        _show(output, terminal)
    return output.getvalue()


def _show(output, terminal):
    display = Display(
        100,
        "tokens",
        lambda step: step / 40,
        Console(file=output, force_terminal=terminal, width=84, _environ={"TERM": "xterm"}),
    )
    log.info("[bold]a\x1b[2J.txt")
    for step in range(1, 101):
        metrics = {"step": step, "loss": 2.5, "step_seconds": 2, "tokens_per_second": 12_345}
        metrics |= {"grad_norm": None if step == 50 else 0.5, "learning_rate": 3e-4, "mfu": 0.412}
        metrics |= HELD_OUT_MIX if step == 70 else {}
        display.show(metrics | ({"held_out_loss": 2.75} if step == 50 else {}))
    display.close()


def test_a_log_gets_a_few_plain_lines():
    lines = shown(terminal=False).splitlines()
    assert lines[:2] == ["[bold]a\\x1b[2J.txt", f"step   1/100  {FIGURES}  0:03:18 left"]
    assert len(lines) < 10
    assert any(line.endswith("held-out loss 2.7500") for line in lines)
    mixed = "held-out loss 2.0000 (web 1.0000, books 3.0000), next-token loss 4.0000"
    assert any(line.endswith(mixed) for line in lines)
    assert lines[-1].startswith("step 100/100")


def test_a_terminal_gets_a_bar_and_its_cursor_back():
    text = shown(terminal=True)
    assert "━" in text
    assert f"0:03:18 left\n{FIGURES}" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")
