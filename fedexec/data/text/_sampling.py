"""Seeded sampling of splits. The package's generator is salted in each process, so its own sampling cannot repeat."""

import heapq
import math
import random
from functools import cached_property
from typing import Any

from fedexec.data._messages import message_class

_UNKNOWN_PENALTY = 10.0
_BPE, _USER_DEFINED = 2, 4
_NORMAL = (0, 1)  # 0 if the field is absent


def parsed_model(data: bytes) -> Any:
    messages = {
        "Piece": {"piece": (1, "string"), "score": (2, "float"), "type": (3, "int32")},
        "Trainer": {"model_type": (3, "int32"), "byte_fallback": (35, "bool")},
        "Normalizer": {},
        "Model": {"pieces": (1, "Piece[]"), "trainer": (2, "Trainer"), "normalizer": (3, "Normalizer")},
    }
    return message_class(messages).FromString(data)


class Sampler:
    """Draws from the distributions that the package does, as pieces."""

    def __init__(self, processor: Any) -> None:
        self._processor, model = processor, parsed_model(processor.serialized_model_proto())
        self._scores = {piece.piece: piece.score for piece in model.pieces if piece.type in _NORMAL}
        self._unknown = min(self._scores.values(), default=0.0) - _UNKNOWN_PENALTY
        self._fixed = {piece.piece for piece in model.pieces if piece.type == _USER_DEFINED}
        self._is_bpe = model.trainer.model_type == _BPE
        self._falls_back_to_bytes = model.trainer.byte_fallback
        self._scores |= dict.fromkeys(self._fixed, 0.0)

    def sample(self, text: str | bytes, nbest_size: int, alpha: float, draws: random.Random) -> list[str]:
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        if nbest_size > 1 and not self._is_bpe:
            candidates = self._processor.nbest_encode(text, nbest_size=nbest_size, out_type=str)
            scores = [alpha * sum(map(self._score, pieces)) for pieces in candidates]
            return _drawn(candidates, scores, draws)  # type: ignore[no-any-return]
        split = self._with_dropout if self._is_bpe else self._from_lattice
        return self._with_unknowns(split(self._processor.normalize(text), alpha, draws))

    @cached_property
    def _prefixes(self) -> set[str]:
        return {piece[:size] for piece in self._scores for size in range(1, len(piece) + 1)}

    def _score(self, piece: str) -> float:
        if piece in self._scores:
            return self._scores[piece]  # type: ignore[no-any-return]
        if self._falls_back_to_bytes:  # a character counts once, at its first byte
            return 0.0 if piece[3] in "89AB" else self._unknown
        return self._unknown * len(piece)

    def _from_lattice(self, text: str, alpha: float, draws: random.Random) -> list[str]:
        """Sums the weights of all ways to finish from each position, and then walks forward by them."""
        totals, steps = [0.0] * (len(text) + 1), dict[int, tuple[list[int], list[float]]]()
        for start in reversed(range(len(text))):
            stops, weights = [start + 1], [alpha * self._scores.get(text[start], self._unknown) + totals[start + 1]]
            for stop in range(start + 2, len(text) + 1):
                if (piece := text[start:stop]) not in self._prefixes:
                    break
                if piece in self._scores:
                    stops.append(stop)
                    weights.append(alpha * self._scores[piece] + totals[stop])
            top, steps[start] = max(weights), (stops, weights)
            totals[start] = top + math.log(sum([math.exp(weight - top) for weight in weights]))
        pieces, start = [], 0
        while start < len(text):
            stop = _drawn(*steps[start], draws)
            pieces.append(text[start:stop])
            start = stop
        return pieces

    def _with_dropout(self, text: str, alpha: float, draws: random.Random) -> list[str]:
        """Merges neighbours, best first, and skips each merge with probability `alpha`."""
        symbols, start = dict[int, str](), 0
        while start < len(text):
            symbols[start] = max((x for x in self._fixed if text.startswith(x, start)), key=len, default=text[start])
            start += len(symbols[start])
        before, agenda = (
            {start + len(symbol): start for start, symbol in symbols.items()},
            list[tuple[float, int, str]](),
        )

        def pair_at(left: int | None) -> str | None:
            right = None if left not in symbols else symbols.get(left + len(symbols[left]))
            is_open = right is not None and left is not None and self._fixed.isdisjoint((symbols[left], right))
            return symbols[left] + right if is_open else None  # type: ignore[index, operator]

        def offer(left: Any) -> None:
            if (pair := pair_at(left)) and pair in self._scores:
                heapq.heappush(agenda, (-self._scores[pair], left, pair))

        for left in symbols:
            offer(left)
        while agenda:
            _, left, pair = heapq.heappop(agenda)
            if pair_at(left) == pair and draws.random() >= alpha:
                del symbols[left + len(symbols[left])]
                symbols[left], before[left + len(pair)] = pair, left
                offer(before.get(left))
                offer(left)
        return list(symbols.values())

    def _with_unknowns(self, pieces: list[str]) -> list[str]:
        """An unknown character becomes its bytes, or else joins the unknown ones before it."""
        result: list[str] = []
        for piece in pieces:
            if piece not in self._scores and self._falls_back_to_bytes:
                result += [f"<0x{byte:02X}>" for byte in piece.encode()]
            elif piece not in self._scores and result and result[-1] not in self._scores:
                result[-1] += piece
            else:
                result.append(piece)
        return result


def _drawn(options: list[Any], log_weights: list[float], draws: random.Random) -> Any:
    top = max(log_weights)
    return draws.choices(options, [math.exp(weight - top) for weight in log_weights])[0]
