"""What every subcommand does differently from Typer's own."""

from collections import Counter
from copy import copy
from typing import Any

import typer
from typer.core import TyperCommand

# The metavars of numbers and choices. As in other programs, the last such value wins.
_OVERRIDDEN = (None, "N", "PORT", "SECONDS", "SHARE", "SIZE", "T")


class InstepCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses a second value for a flag that takes one, where Typer would drop the first."""
        if not ctx.resilient_parsing:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            for flag, count in Counter(given).items():
                if count > 1 and not flag.multiple and flag.metavar not in _OVERRIDDEN:
                    raise typer.BadParameter(
                        f"it is given {count} times, and takes one value.", param_hint=flag.opts[0]
                    )
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Leaves aliases out of the column of flags, where they would be cut short."""
        shown = copy(self)
        shown.params = [copy(flag) for flag in self.params]
        for flag in shown.params:
            flag.opts = flag.opts[:1]
        TyperCommand.format_help(shown, ctx, formatter)
