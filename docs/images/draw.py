"""Redraw the schedules in this folder: python docs/images/draw.py"""

from pathlib import Path

from stageloom.schedules import KINDS, Costs, generate, place, read_case, search, simulate, with_recompute, write_svg

HERE = Path(__file__).parent


def draw_auto() -> None:
    case = read_case(HERE.parents[1] / "examples" / "case.json")
    costs, limit = case.costs, case.memory_limit
    stages = place("1f1b", case.ranks, len(costs.blocks), costs=costs)
    fitted = with_recompute(generate("1f1b", stages, case.microbatches), "bubble", costs=costs, memory_limit=limit)
    panels = {
        "1f1b, recomputing just enough to fit": simulate(fitted, costs),
        "auto, in the same memory": simulate(search(case), costs),
    }
    write_svg(HERE / "auto.svg", panels, memory_limit=limit)


def draw_bubble() -> None:
    titles = {"1f1b": "1f1b: each backward is one B", "zb-h1": "zb-h1: W is put off, and fills the waits"}
    panels = {title: simulate(generate(kind, place(kind, 4, 4), 8), Costs.unit(4)) for kind, title in titles.items()}
    write_svg(HERE / "bubble.svg", panels, units=False)


def draw_kinds() -> None:
    panels = {kind: simulate(generate(kind, place(kind, 4, 8), 8), Costs.unit(8)) for kind in KINDS}
    write_svg(HERE / "kinds.svg", panels, units=False)


if __name__ == "__main__":
    draw_auto()
    draw_bubble()
    draw_kinds()
