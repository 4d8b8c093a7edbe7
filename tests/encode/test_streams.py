from itertools import count, islice

import pytest
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader

from prefpad import PrefPadError
from prefpad.data import open_source
from prefpad.encode.encoder import Encoder
from prefpad.encode.prepared import prepare_cached
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.stream import EncodedStream
from tests.encode.samples import plain
from tests.tiny import text_pairs

ROWS = text_pairs(12)
SETTINGS = EncodeSettings(max_length=16)


def stream_of(data, tokenizer, **options):
    return EncodedStream(open_source(data), Encoder(tokenizer, SETTINGS), **options)


def sharded():
    return Dataset.from_list(ROWS).to_iterable_dataset(num_shards=3)


def test_a_stream_gives_the_rows_that_preparing_gives(tokenizer):
    prepared = prepare_cached(open_source(Dataset.from_list(ROWS)), tokenizer, SETTINGS).dataset
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    streamed = [[row[name].tolist() for name in columns] for row in stream_of(sharded(), tokenizer)]
    assert streamed == [[row[name] for name in columns] for row in prepared]


def test_a_stream_that_can_be_read_only_once_loses_no_row(tokenizer):
    remaining = iter(ROWS)
    once = IterableDataset.from_generator(lambda: (row for row in remaining))
    assert len(list(stream_of(once, tokenizer))) == len(ROWS)


def test_an_endless_stream_is_read_as_far_as_needed_and_accounted_for(tokenizer, notices):
    endless = IterableDataset.from_generator(lambda: (plain(f"{n}", " a" if n == 1 else " yes", " a") for n in count()))
    rows = iter(stream_of(endless, tokenizer))
    assert [row["origin_number"] for row in islice(rows, 3)] == [0, 2, 3]
    rows.close()
    assert "as far as it was read" in notices() and "1 identical replies (dataset, row 1)" in notices()


def test_the_account_is_given_once_and_not_every_epoch(tokenizer, notices):
    stream = stream_of(sharded(), tokenizer)
    assert len([*stream, *stream]) == 24
    assert notices().count("12 rows") == 1


@pytest.mark.parametrize(("start", "stop"), [(0, None), (3, None), (0, 3)])
def test_dataloader_workers_yield_each_pair_once(start, stop, tokenizer):
    loader = DataLoader(stream_of(sharded(), tokenizer, start=start, stop=stop), batch_size=None, num_workers=2)
    assert [row["origin_number"] for row in loader] == list(range(12))[start:stop]


def test_a_shuffled_stream_changes_with_the_epoch_unless_its_start_is_held_out(tokenizer):
    def epochs(**options):
        stream = stream_of(sharded().shuffle(seed=0), tokenizer, **options)
        return [stream.set_epoch(epoch) or [row["chosen_ids"].tolist() for row in stream] for epoch in (0, 1)]

    first, second = epochs()
    assert first != second and sorted(first) == sorted(second)
    first, second = epochs(start=3)
    assert first == second


def test_a_stream_cannot_be_stored(tokenizer):
    with pytest.raises(PrefPadError, match="is a stream"):
        prepare_cached(open_source(sharded()), tokenizer, SETTINGS)
