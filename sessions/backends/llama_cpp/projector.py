"""A vision projector, which lays pictures out as tiles and encodes those: llama.cpp's `Vision`."""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from cachetools import LRUCache

from sessions.backends import hardware
from sessions.backends.base import Encoding, PictureLayout
from sessions.backends.llama_cpp import library, mtmd_library, parameters
from sessions.backends.llama_cpp.context import Placement, float_view
from sessions.backends.llama_cpp.kernels.loading import Kernels
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.config.settings import ModelSettings
from sessions.errors import InvalidRequest, StartError
from sessions.pictures.decoding import pixels
from sessions.pictures.tiles import Tile

_MOST_PIXELS = 2048 * 2048  # No encoder takes more, and Pillow scales faster than libmtmd.
_WIDEST = 50  # A thinner picture is stretched, as some encoders need whole patches.
_SMALLEST_SIDE = 2
_OPEN_PICTURES = 4

Size = tuple[int, int]


class _Parts:
    """A picture as libmtmd has split it: runs of tokens, and tiles."""

    def __init__(self, mtmd: Any, handle: Any, size: Size, rgb: bytes | None) -> None:
        """Without `rgb`, the tiles can only be counted."""
        self._mtmd, self._all = mtmd, mtmd.mtmd_input_chunks_init()
        data = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(*size, data)
        part = ctypes.pointer(mtmd.mtmd_input_part(None, bitmap))
        failed = mtmd.mtmd_tokenize_from_parts(handle, self._all, ctypes.pointer(part), 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise InvalidRequest(f"The model cannot take a picture: {library.failure_reason()}.")
        numbers = range(mtmd.mtmd_input_chunks_size(self._all))
        chunks = [mtmd.mtmd_input_chunks_get(self._all, number) for number in numbers]
        self.tiles = [chunk for chunk in chunks if not self._is_text(chunk)]
        self.layout: PictureLayout = [*map(self._entry, chunks)]
        self.longest_tile = max(each for each in self.layout if isinstance(each, int))

    def __del__(self) -> None:
        self._mtmd.mtmd_input_chunks_free(self._all)

    def _is_text(self, chunk: Any) -> bool:
        kind = self._mtmd.mtmd_input_chunk_get_type(chunk)
        return bool(kind == self._mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)

    def _entry(self, chunk: Any) -> list[int] | int:
        if not self._is_text(chunk):
            return int(self._mtmd.mtmd_input_chunk_get_n_tokens(chunk))
        count = ctypes.c_size_t()
        tokens = self._mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
        return list(tokens[: count.value])


class Projector:
    def __init__(
        self,
        path: Path,
        tokenizer: LlamaTokenizer,
        settings: ModelSettings,
        kernels: Kernels,
        card: int | None,
    ) -> None:
        """`card` is a device's handle, or None for the CPU."""
        self._path, self._tokenizer = path, tokenizer
        self._settings, self._kernels = settings, kernels
        self._mtmd = mtmd_library.load(settings.cache_folder)
        self._lock = threading.Lock()
        """Keeps `close` from freeing the handle under `layout`."""
        self._plan = lru_cache(maxsize=4096)(self._size_and_layout)
        self._open_pictures = LRUCache[str, _Parts](_OPEN_PICTURES)
        self._handle = self._load(card)
        try:
            self._check()
        except BaseException:
            self.close()
            raise

    def layout(self, width: int, height: int) -> PictureLayout:
        return self._plan(width, height)[1]

    def encode(self, tile: Tile, read: Callable[[], bytes]) -> Encoding:
        picture = tile.picture
        if not (parts := self._open_pictures.pop(picture.id, None)):
            size = self._plan(picture.width, picture.height)[0]
            parts = _Parts(self._mtmd, self._handle, size, pixels(read(), size))
        if tile.number + 1 < len(parts.tiles):
            self._open_pictures[picture.id] = parts
        chunk = parts.tiles[tile.number]
        with self._kernels.in_use(), library.captured_log():
            if self._mtmd.mtmd_encode_chunk(self._handle, chunk):
                raise RuntimeError(f"the vision encoder failed: {library.failure_reason()}")
        output = self._mtmd.mtmd_get_output_embd(self._handle)
        rows = float_view(output, tile.length, llama.llama_model_n_embd_inp(self._tokenizer.model))
        return Encoding(rows.copy(), self._placement(chunk, tile.length))

    def close(self) -> None:
        with self._lock:
            self._open_pictures.clear()
            if self._handle:
                self._mtmd.mtmd_free(self._handle)
            self._handle = None

    def _load(self, card: int | None) -> Any:
        settings, params = self._settings, self._mtmd.mtmd_context_params_default()
        params.use_gpu, params.device = card is not None, card
        params.n_threads = settings.batch_threads or settings.threads or hardware.usable_cores()
        params.flash_attn_type = parameters.FLASH_ATTENTION[settings.flash_attention]
        params.print_timings, params.warmup = False, card is not None
        with library.captured_log():
            name = os.fsencode(self._path)
            handle = self._mtmd.mtmd_init_from_file(name, self._tokenizer.model, params)
        if not handle:
            library.raise_if_out_of_memory()
            raise StartError(f"Cannot load the projector {self._path}: {library.failure_reason()}.")
        return handle

    def _check(self) -> None:
        if not self._mtmd.mtmd_support_vision(self._handle):
            raise StartError(f"The projector {self._path} is not for pictures.")
        self._is_causal = not self._mtmd.mtmd_decode_use_non_causal(self._handle, None)
        self._most_cells = self._settings.image_max_tokens
        if not self._is_causal:  # Then a tile has to fit one batch.
            self._most_cells = min(self._most_cells, self._settings.batch_size)
            longest = max(each for each in self.layout(2048, 2048) if isinstance(each, int))
            if longest > self._settings.batch_size:
                raise StartError(f"{self._path.name} needs a --batch-size of at least {longest}.")

    @contextmanager
    def _any_handle(self) -> Iterator[Any]:
        """While the model is unloaded, the projector is loaded for just this block."""
        with self._lock:
            handle = self._handle or self._load(None)
            try:
                yield handle
            finally:
                if not self._handle:
                    self._mtmd.mtmd_free(handle)

    def _size_and_layout(self, width: int, height: int) -> tuple[Size, PictureLayout]:
        """The size at which libmtmd gets such a picture, and what it makes of that."""
        width, height = max(width, height // _WIDEST), max(height, width // _WIDEST)
        scale = min(math.sqrt(_MOST_PIXELS / (width * height)), 1)
        with self._any_handle() as handle, library.captured_log():

            def at(scale: float) -> tuple[Size, _Parts]:
                across, down = (max(int(each * scale), _SMALLEST_SIDE) for each in (width, height))
                return (across, down), _Parts(self._mtmd, handle, (across, down), None)

            size, parts = at(scale)
            while parts.longest_tile > self._most_cells:
                scale *= min(math.sqrt(self._most_cells / parts.longest_tile), 0.95)
                if min(width, height) * scale < _SMALLEST_SIDE:
                    break
                if (smaller := at(scale))[1].longest_tile < parts.longest_tile:
                    size, parts = smaller
        return size, parts.layout

    def _placement(self, chunk: Any, length: int) -> Placement:
        mtmd = self._mtmd
        if not mtmd.mtmd_decode_use_mrope(self._handle):
            positions = np.arange(length, dtype=np.int32)[None]
            return Placement(positions, np.ones_like(positions), length, self._is_causal)
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)

        def from_position(start: int) -> Any:
            cells = (mtmd.mtmd_image_tokens_get_decoder_pos(image, start, n) for n in range(length))
            return np.array([(cell.t, cell.y, cell.x, cell.z) for cell in cells], np.int32).T

        first, advance = from_position(0), mtmd.mtmd_input_chunk_get_n_pos(chunk)
        return Placement(first, from_position(1) - first, advance, self._is_causal)
