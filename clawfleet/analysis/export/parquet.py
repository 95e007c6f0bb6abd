"""Writes rows to a Parquet file, a bounded batch at a time. It needs pyarrow, from the extra `export`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clawfleet.analysis.base import Json
from clawfleet.analysis.export.runs import ColumnTypes

_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_BATCH_BYTES = 8 << 20
_CELL_BYTES = 40  # roughly what Python spends on a value in a row, beyond its text


def table_schema(columns: ColumnTypes) -> pa.Schema:
    return pa.schema({name: _TYPES[kind] for name, kind in columns.items()})


def sft_schema(columns: ColumnTypes, with_tools: bool, about: Json) -> pa.Schema:
    """Its metadata makes `datasets` decode the images, and holds `about` under the key "clawfleet".

    Messages with tool calls differ in their keys, which a struct would fill with nulls that chat templates misread.
    So with tools each message is a JSON text, which `datasets` decodes too.
    """
    part = pa.struct({"type": pa.string(), "text": pa.string()})
    messages = pa.list_(pa.json_() if with_tools else pa.struct({"role": pa.string(), "content": pa.list_(part)}))
    image = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    types = {"prompt": messages, "completion": messages, "images": pa.list_(image)}
    features = {"images": [{"_type": "Image"}]}
    if with_tools:
        types["tools"] = pa.string()
        features |= {name: [{"_type": "Json"}] for name in ("prompt", "completion")}
    metadata = {"huggingface": json.dumps({"info": {"features": features}}), "clawfleet": json.dumps(about)}
    return pa.schema(types | {name: _TYPES[kind] for name, kind in columns.items()}, metadata)


def with_json_messages(row: Json) -> Json:
    return row | {name: [*map(json.dumps, row[name])] for name in ("prompt", "completion")}


def write_parquet(path: Path, schema: pa.Schema, rows: Iterable[Json]) -> None:
    plain = pa.schema(map(_without_extension, schema))
    # The writer keeps each batch's statistics until the end, so they are left out, and memory does not grow.
    with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd", write_statistics=False) as writer:
        for batch in _batches(rows):
            writer.write_table(pa.Table.from_pylist(batch, plain).cast(schema))


def _without_extension(field: pa.Field) -> pa.Field:
    """pyarrow cannot make a list of JSON texts from Python values, but it can cast a list of strings to one."""
    item = field.type.value_type if pa.types.is_list(field.type) else None
    return field.with_type(pa.list_(item.storage_type)) if isinstance(item, pa.BaseExtensionType) else field


def _batches(rows: Iterable[Json]) -> Iterator[list[Json]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if (size := size + _size(row)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return _CELL_BYTES + (len(value) if isinstance(value, str | bytes) else 0)
