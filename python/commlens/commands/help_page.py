"""A command's help, which names its arguments as the manual does, and not by Python's types."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """A command whose arguments are shown by their `metavar` alone, as in `PATH...`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(each.metavar for each in self._of_type("argument", ctx))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {
            "Arguments": [(each.metavar, each.help) for each in self._of_type("argument", ctx)],
            "Options": [each.get_help_record(ctx) for each in self._of_type("option", ctx)],
        }
        for title, rows in sections.items():
            if shown := list(filter(None, rows)):
                with formatter.section(title):
                    formatter.write_dl(shown)

    def _of_type(self, name: str, ctx: Any) -> list[Any]:
        return [each for each in self.get_params(ctx) if each.param_type_name == name]
