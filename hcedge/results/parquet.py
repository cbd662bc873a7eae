"""Writing results as Parquet."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import inspect

from hcedge.bundle.settings import Output
from hcedge.errors import needs_extra
from hcedge.host.files import whole_file
from hcedge.inference.prediction import FAILURE_FIELDS, Prediction, field_names
from hcedge.results.rows import Row

with needs_extra("ray", "Parquet"):
    import pyarrow as pa
    import pyarrow.parquet

_ROWS_WRITTEN = 1 << 16


def prediction_type(outputs: Sequence[Output]) -> pa.StructType:
    """Return the Arrow type of `Prediction.to_dict` for a model with these outputs."""

    def convert(kind: inspect.Type) -> pa.DataType:
        match kind:
            case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())):
                return convert(inner)
            case inspect.DictType():
                return pa.struct({output.name: convert(kind.value_type) for output in outputs})
            case inspect.DataclassType():
                return pa.struct({field.name: convert(field.type) for field in kind.fields})
        plain = {inspect.FloatType: pa.float64(), inspect.IntType: pa.int64(), inspect.BoolType: pa.bool_()}
        return plain.get(type(kind), pa.string())

    fields = convert(inspect.type_info(Prediction))
    failure = [(name, convert(inspect.type_info(kind))) for name, kind in FAILURE_FIELDS.items()]
    return pa.struct([*map(fields.field, field_names(len(outputs))), *failure])


def as_unicode(row: Row) -> Row:
    """Spell out lone surrogates, which a file's name can hold and Arrow refuses."""
    return {
        name: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for name, value in row.items()
    }


def write_parquet(path: Path, rows: Iterable[Row], outputs: Sequence[Output]) -> int:
    """Write the rows and return how many failed. Ids become text, because one manifest can mix text and numbers."""
    schema, failed = pa.schema([("id", pa.string()), *prediction_type(outputs)]), 0
    records = (as_unicode(row | {"id": str(row["id"])}) for row in rows)
    with whole_file(path) as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while part := list(itertools.islice(records, _ROWS_WRITTEN)):
            writer.write_table(pa.Table.from_pylist(part, schema))
            failed += sum("error" in row for row in part)
    return failed
