"""A run's times, divided into cases: one language in one layout."""

from dataclasses import dataclass
from statistics import geometric_mean

from ..plan import Cell, Layout
from ..results import Results, Times, fastest_peer, ratio
from .plan import LANGUAGES, SIZED_CALLS, SIZES, Language


@dataclass(frozen=True)
class Case:
    language: Language
    layout: Layout
    cells: dict[Cell, Times]

    def __str__(self) -> str:
        return f"{self.language.title}, {self.layout}"

    @property
    def sized_cells(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.collective in SIZED_CALLS]

    @property
    def is_complete(self) -> bool:
        return len(self.sized_cells) == len(SIZED_CALLS) * len(SIZES)

    def peer(self, cell: Cell) -> str:
        peer = fastest_peer(self.cells[cell], self.language.ours, self.language.peers)
        assert peer, "a language's contenders always run together"
        return peer

    def share(self, cell: Cell, peer: str | None = None) -> float:
        """Our time divided by the peer's, or by the fastest peer's."""
        return ratio(self.cells[cell], self.language.ours, peer or self.peer(cell))

    def mean_share(self, peer: str | None = None) -> float:
        return geometric_mean(self.share(cell, peer) for cell in self.sized_cells)


def cases_of(results: Results) -> list[Case]:
    cases = []
    for language in LANGUAGES.values():
        for layout in language.layouts:
            cells = {
                cell: {name: times[name] for name in language.contenders}
                for cell, times in results.cells.items()
                if cell.layout == layout and language.ours in times
            }
            if cells:
                cases.append(Case(language, layout, cells))
    return cases
