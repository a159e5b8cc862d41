"""The one pass that checks every row of a log, and gathers what the solver must know."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from distampi.errors import LogError
from distampi.logs import shelf
from distampi.logs.columns import Layout, lay_out
from distampi.logs.episodes import Chunk, Linker, Together, stray_row
from distampi.logs.inference import Survey
from distampi.logs.parts import File, Part
from distampi.logs.pieces import NO_SUMS, Piece, summed
from distampi.logs.rows import Decoder, Rows
from distampi.logs.sampling import Sampler
from distampi.logs.settings import Reading
from distampi.logs.transitions import Transitions

#: CSV files up to this many bytes in all travel as arrays, and are never parsed again.
CARRIED = 2**24


def _layouts(parts: Sequence[Part], settings: Reading) -> list[Layout]:
    headers = {tuple(part.names): part for part in reversed(parts)}
    known = {names: lay_out(names, settings, str(part)) for names, part in headers.items()}
    layouts = [known[tuple(part.names)] for part in parts]
    for part, layout in zip(parts, layouts, strict=True):
        for role, ours, theirs in zip(Layout._fields, layouts[0], layout, strict=True):
            if bool(ours) != bool(theirs):
                having, lacking = (parts[0], part) if ours else (part, parts[0])
                raise LogError(
                    f"{lacking} has no column {(ours or theirs)[0]!r}, but {having} has. Give all "
                    f"files the same columns, or pass {role}=False."
                )
    return layouts


def _stream(
    parts: Sequence[Part], layouts: list[Layout], decoder: Decoder
) -> Iterator[tuple[Piece, Rows]]:
    for part, layout in zip(parts, layouts, strict=True):
        offset = 0
        for span in part.spans:
            piece = Piece(part, layout, span)
            for rows in decoder.rows(part, layout, span, offset):
                offset += len(rows.states)
                yield piece, rows


def scan(name: str, parts: Sequence[Part], settings: Reading) -> Transitions:
    layouts, files = _layouts(parts, settings), [p for p in parts if isinstance(p, File)]
    carried = all(file.slow for file in files) and sum(file.size for file in files) <= CARRIED
    decoder, link, together = Decoder(settings), Linker(settings), Together()
    survey, sampler, sums, size = Survey(), Sampler(), NO_SUMS, 0
    pieces: list[Piece] = []
    chunks: list[Chunk] = []
    for current, ahead in pairwise(chain(_stream(parts, layouts, decoder), [None])):
        assert current is not None
        (piece, rows), following = current, ahead[1].head() if ahead else None
        if not pieces and rows.closing[0]:
            raise stray_row(rows, 0)
        if not pieces or piece is not pieces[-1]:
            piece.episode, piece.before = link.episode, sums
            pieces.append(piece)
        together.add(rows)
        if (chunk := link(rows, following)).n:
            survey.add(chunk)
            sampler.add(chunk)
            sums, size = summed(sums, chunk), size + sum(column.nbytes for column in chunk)
            chunks += [chunk] * carried
        piece.n, piece.after, piece.following = piece.n + chunk.n, sums, following
    if not survey.n:
        raise LogError(f"There are no transitions in {name}. A log needs at least one.")

    layout = layouts[0]
    if layout.episode or not layout.next_state:
        episodic = together.holds
    else:  # flags alone mark episodes only if most rows lead to the row after them
        episodic = bool(layout.truncated) and link.episode <= survey.n / 2
    small = size <= shelf.MEMORY
    store = (
        Chunk.join(chunks) if carried else shelf.Shelf([p for p in pieces if p.n], decoder, small)
    )
    words = zlib.crc32(repr(list(decoder.coder.words)).encode())
    checks = (*sums[:-1], sums[-1] if episodic else 0, words)
    return Transitions(
        name=name,
        domain=survey.domain(decoder, name),
        reward_bounds=(float(survey.rewards.low[0]), float(survey.rewards.high[0])),
        endings=survey.endings,
        dropped=link.dropped,
        episodic=episodic,
        # In halves, because fingerprints are compared to only six digits.
        fingerprint=[float(half) for check in checks for half in divmod(check, 2**16)],
        _bounds=shelf.cut(survey.n, None if small else getattr(store, "edges", None)),
        _rows=store,
        _coder=decoder.coder,
        _drawn=sampler.result(episodic),
    )
