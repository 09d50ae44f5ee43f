"""`%%dlviz`, which `%load_ext dlviz` registers."""

from __future__ import annotations

from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from .report.watch import watch


def register(shell: Any) -> None:
    def dlviz(line: str, cell: str) -> None:
        """Run the cell, and show a report on each DataLoader that it iterates.

        `%%dlviz name` also keeps the report in a variable, as for `name.save("report.html")`.
        """
        name = line.partition("#")[0].strip()
        if name and not name.isidentifier():
            raise UsageError(f"%%dlviz takes a variable's name or nothing, but got {name!r}.")
        code = shell.transform_cell(cell)
        if shell.should_run_async(cell, transformed_cell=code):
            raise UsageError("%%dlviz cannot run await. Use `with dlviz.watch() as report:`.")
        with watch() as report:
            result = shell.run_cell(cell)
        if name:
            shell.user_ns[name] = report
        if report.timelines:
            display(report)
        elif result.success:
            print("No DataLoader gave a batch in this cell, so there is no report.")
        if not result.success:  # so that Run All stops; the traceback has been shown
            error = result.error_before_exec or result.error_in_exec
            summary = [f"{type(error).__name__}: {error}"]
            error._render_traceback_ = lambda: summary
            raise error

    shell.register_magic_function(dlviz, "cell")
