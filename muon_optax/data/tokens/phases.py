"""Carrying a state over to a new phase of training, whose recipe and batches may differ."""

import dataclasses
import logging
from collections.abc import Sequence

from muon_optax.data.files.catalog import Catalog, Resolver
from muon_optax.data.stream.state import State
from muon_optax.data.tokens.pipeline import Pipeline, reading_of
from muon_optax.data.tokens.places import Place, ReaderPlace, read_place

_log = logging.getLogger(__name__)


def carry_over(
    state: State, pipeline: Pipeline, resolvers: Sequence[Resolver]
) -> tuple[Pipeline, list[Catalog], list[ReaderPlace]]:
    """The new phase's pipeline and catalogs, and the places at which this host's readers begin."""
    old, sources = state["settings"], pipeline.sources
    catalogs, origins = _matched(state, pipeline, resolvers)
    readers = old["readers"]
    shares = old.get("shares", readers)
    places = [read_place(state, reader) for reader in range(readers)]

    def place_of(source: int, share: int) -> Place:
        return places[share % readers].sources[source * (shares // readers) + share // readers]

    obstacle = None
    if old["tokenizer"] != pipeline.tokenizer.fingerprint:
        obstacle = "the tokenizer has changed"
    elif shares % (pipeline.recipe.readers or shares):
        obstacle = f"it was dealt to {shares} readers; leave readers unset, or make it a divisor"
    elif origins and shares != pipeline.readers:
        pipeline = dataclasses.replace(pipeline, inherited_shares=shares)
    new = pipeline.settings(catalogs)

    # For each source that stays: how it was read if that has changed, or why it cannot go on.
    recut, obstacles = {}, {}
    for number, origin in origins.items():
        before = reading_of(old, origin, pipeline.tokenizer)
        now = reading_of(new, number, pipeline.tokenizer)
        why, has_chats = obstacle, any(place_of(origin, share).chats for share in range(shares))
        # Packed rows of shards are counted in rows, and all other reading of them in tokens.
        if (before.packing == "rows") != (now.packing == "rows"):
            why = why or 'packing has changed to or from "rows"'
        if has_chats and old["chat_template"] != new["chat_template"]:
            why = why or "the chat template has changed"
        if why:
            obstacles[number] = why
            _log.warning(
                "%s cannot keep its place, because %s. It starts a new epoch, so data that was "
                "already trained on will repeat.",
                *(sources[number].name, why),
            )
            continue
        _log.info("%s goes on from where the last phase left it.", sources[number].name)
        if now.holdout > before.holdout:
            _log.warning("The holdout has grown, so some of it has already been trained on.")
        if before != now:
            recut[number] = before

    def carried(number: int, share: int) -> Place | None:
        if number not in origins:
            return None
        if number in obstacles:
            epoch = max(place_of(origins[number], other).epoch for other in range(shares))
            return Place(pipeline.orders[number], epoch + 1)
        place = place_of(origins[number], share)
        return place.recut(recut[number]) if number in recut else place

    return pipeline, catalogs, pipeline.start(carried)


def _matched(
    state: State, pipeline: Pipeline, resolvers: Sequence[Resolver]
) -> tuple[list[Catalog], dict[int, int]]:
    """Each source's catalog and, for those that stay, their number in the old recipe.

    A source stays if it has the same files, read in the same way, wherever they are now.
    """
    unclaimed = dict(enumerate(state["settings"]["sources"]))
    catalogs, origins = [], {}
    for number, (source, resolver) in enumerate(zip(pipeline.sources, resolvers, strict=True)):
        for origin, saved in unclaimed.items():
            columns = (saved["column"], saved.get("prompt_column"))
            if columns == (source.column, source.prompt_column):
                catalog = resolver.catalog_for(saved["data"])
                if catalog.describe() == saved["data"]:
                    origins[number] = origin
                    del unclaimed[origin]
                    break
        else:
            catalog = resolver.catalog()
        catalogs.append(catalog)
    names = dict(enumerate(state.get("names", ())))
    for number, source in enumerate(pipeline.sources):
        if number in origins:
            continue
        # A state of version 1 has no names, so any source that has gone may be this one.
        if any(names.get(origin, source.name) == source.name for origin in unclaimed):
            _log.warning(
                "%s starts at its beginning, because no source of the last phase had the same "
                "files, format and column. What it shares with one of them will repeat.",
                source.name,
            )
        else:
            _log.info("%s is new, and starts at its beginning.", source.name)
    return catalogs, origins
