"""Matching the columns of one list file to those of another, by their headings."""

from fmtbench.core.errors import SourceError

# For each field that came from headed columns, their headings in order.
Headings = dict[str, list[str]]


def headings_of(dataset: object) -> Headings:
    headings = getattr(dataset, "headings", None)
    return headings if isinstance(headings, dict) else {}


def matched(ours: Headings, theirs: Headings, name: str) -> dict[str, list[tuple[str, int]]]:
    """For each field that must be rearranged to match `theirs`: where we have its columns now."""
    places = {h: (field, at) for field, own in ours.items() for at, h in enumerate(own)}
    known = {heading for own in theirs.values() for heading in own}
    moves = {}
    for field in (field for field in ours if theirs.get(field, ours[field]) != ours[field]):
        own, wanted = ours[field], theirs[field]
        if len(own) == len(wanted) and {*wanted} <= places.keys() and {*own} <= known:
            moves[field] = [places[heading] for heading in wanted]
        # One column under another heading, such as `class` for `label`, can mean only one thing.
        elif len(own) > 1 or field == "values" or own[0] in known or wanted[0] in places:
            raise other_columns(name, field, own, wanted)
    return moves


def other_columns(name: str, field: str, own: list[str], wanted: list[str]) -> SourceError:
    return SourceError(
        f"{name} takes {field} from the columns {', '.join(own)}, and the samples that it is to "
        f"join take it from {', '.join(wanted)}. Head and order the columns alike."
    )


def require_alike(ours: Headings, theirs: Headings, name: str) -> None:
    """For samples whose values are stored already, and cannot be rearranged."""
    for field in matched(ours, theirs, name):
        raise other_columns(name, field, ours[field], theirs[field])
