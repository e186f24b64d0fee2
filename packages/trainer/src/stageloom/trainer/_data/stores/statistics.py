"""What happened to the records. It is stored with the tokens, so that every run shows it."""

from dataclasses import dataclass, field

from stageloom.trainer._text import counted

_PROBLEMS_KEPT = 5
_COLUMNS_KEPT = 12


@dataclass
class DataStatistics:
    """What was read, truncated, dropped and skipped."""

    #: Records, with each text file as one.
    records: int = 0
    text_files: int = 0
    truncated: int = 0
    #: By reason.
    dropped: dict[str, int] = field(default_factory=dict)
    skipped: int = 0
    #: The first few that were skipped.
    problems: list[str] = field(default_factory=list)
    #: Records that became several examples.
    divided: int = 0
    with_specials: int = 0
    columns: list[str] = field(default_factory=list)
    #: Those that could have been read, and were not.
    unused: list[str] = field(default_factory=list)
    #: Those that data.columns names, and no record has.
    never_found: list[str] = field(default_factory=list)
    used_template: bool = False
    #: The special tokens that examples end with.
    end_ids: list[int] = field(default_factory=list)

    def drop(self, reason: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1

    def skip(self, problem: str) -> None:
        self.skipped += 1
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append(problem)

    def use(self, columns: list[str], unused: list[str]) -> None:
        for kept, new in ((self.columns, columns), (self.unused, unused)):
            kept += [column for column in new if column not in kept]
            del kept[_COLUMNS_KEPT:]

    def add(self, later: "DataStatistics") -> None:
        for name in ("records", "text_files", "truncated", "skipped", "divided", "with_specials"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for reason, count in later.dropped.items():
            self.dropped[reason] = self.dropped.get(reason, 0) + count
        self.problems = [*self.problems, *later.problems][:_PROBLEMS_KEPT]
        self.use(later.columns, later.unused)
        self.used_template |= later.used_template
        self.end_ids += [token for token in later.end_ids if token not in self.end_ids]

    def lines(self) -> list[str]:
        """Nothing, for one text file that was taken whole."""
        counts = [
            *([f"{self.truncated:,} truncated"] if self.truncated else []),
            *(f"{count:,} dropped ({reason})" for reason, count in self.dropped.items()),
            *([f"{self.skipped:,} skipped as bad"] if self.skipped else []),
        ]
        total = counted(self.records, "text file" if self.records == self.text_files else "record")
        total += f" ({', '.join(self.columns)})" if self.columns else ""
        lone_text = self.records == self.text_files == 1 and not counts
        lines = [] if lone_text else [f"{total}: {', '.join(counts) or 'none truncated or dropped'}"]
        lines += [f"skipped {problem}" for problem in self.problems]
        if self.unused:
            lines.append(f"columns not used: {', '.join(self.unused)}; data.columns chooses others")
        if self.divided:
            lines.append(
                f"{self.divided:,} became several examples, "
                "since the chat template rewrites earlier turns or ends them with no special token"
            )
        if self.with_specials:
            lines.append(
                f"{self.with_specials:,} with a special token's string, kept as text; "
                "data.special_tokens=parse makes it the token"
            )
        return lines
