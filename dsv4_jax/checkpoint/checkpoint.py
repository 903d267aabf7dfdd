"""Defines an opened model, whose config has been read and whose weights are found on demand."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dsv4_jax.checkpoint import engram, hub, inventory
from dsv4_jax.checkpoint.converted.manifest import DRAFT_FILE, ENGRAM_FILE, Manifest
from dsv4_jax.checkpoint.converted.packed_params import ConvertedSource
from dsv4_jax.checkpoint.dummy import DummySource, dummy_params
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import INDEX_FILE, TOKENIZER_FILE, Tensor, read_header
from dsv4_jax.checkpoint.inventory import NO_DRAFT_HEAD, Ignored, Inventory
from dsv4_jax.checkpoint.loading.loader import ExpertSink, Source, TensorSource, load_params
from dsv4_jax.checkpoint.loading.pieces import held_as
from dsv4_jax.checkpoint.loading.shards import weight_shardings
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.deepseek_names import table_tensors
from dsv4_jax.families.tensors.naming import Naming, layer_of
from dsv4_jax.families.tensors.spec import Storage, by_name, specs_of
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout


@dataclass(frozen=True)
class Checkpoint:
    """Holds a model's config, and loads its weights from tensors, a converted folder or a seed."""

    config: ModelConfig
    config_json: Mapping[str, Any] = field(compare=False, repr=False)  # with overrides applied
    naming: Naming = field(compare=False, repr=False)
    folder: Path | None  # holds the config and any tokenizer; a preset has none
    repo: str | None = None  # the hub id from which missing files are fetched
    dummy_seed: int | None = None  # set if the weights are random
    shortened: bool = False  # `num_hidden_layers` is overridden, so the files may hold more
    manifest: Manifest | None = field(default=None, compare=False, repr=False)  # if converted
    # Keywords of `SamplingParams`, for requests that do not give them.
    default_sampling: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def commit(self) -> str | None:
        """Returns the hub's commit from which every file comes, or None for a local model."""
        return self.folder.name if self.folder and self.repo else None

    def load(
        self,
        dtype: DTypeLike,
        layout: Layout = ONE_DEVICE,
        mesh: Mesh | None = None,
        ffn_mesh: Mesh | None = None,  # if the layout has one
        *,
        progress: bool = True,
        offload: ExpertSink | None = None,
    ) -> Params:
        """Loads the parameters for activations of `dtype`, on `mesh` or else the default device.

        With `offload`, the backbone's routed experts are None in the result. They are handed to it
        in pieces instead, on this thread, after all else and in the order of their numbers.
        """
        mesh = mesh or layout.mesh([*jax.device_put(0).devices()])
        shardings = weight_shardings(describe_params(self.config), layout, mesh, ffn_mesh)
        return self.load_sharded(dtype, shardings, progress=progress, offload=offload)

    def load_sharded(
        self, dtype: DTypeLike, shardings: Params, *, progress: bool, offload: ExpertSink | None
    ) -> Params:
        """Works like `load`, given a sharding for each parameter."""
        description = describe_params(self.config, offload=offload is not None)

        def stream(part: Any, targets: Any) -> Any:
            known = self.storages(dtype), self.sources()
            return load_params(part, *known, targets, progress=progress, offload=offload)

        if self.dummy_seed is None:
            return stream(description, shardings)
        # One program makes all that is not offloaded, since that compiles far quicker than many.
        if offload is None or not (moe := description.moe):
            return dummy_params(self.config, self.dummy_seed, shardings)
        moe_shardings: Any = shardings.moe
        resident = shardings.replace(moe=moe_shardings.replace(gate_up=None, down=None))
        params = dummy_params(self.config, self.dummy_seed, resident)
        stream((moe.gate_up, moe.down), (moe_shardings.gate_up, moe_shardings.down))
        return params

    def sources(self) -> dict[str, Source]:
        """Returns the `Source` of each parameter's pieces, by the parameter's name."""
        names = self.stored_as  # which checks the headers
        if self.dummy_seed is not None:
            return dict.fromkeys(names, DummySource(self.config, self.dummy_seed))
        sources: dict[str, Source] = dict.fromkeys(names, TensorSource(self._released))
        if self.manifest:
            self._fetch(list(self.manifest.files))
            converted = ConvertedSource(self.config.backbone, self.manifest)
            sources |= dict.fromkeys(self.manifest.parameters, converted)
        return sources

    def storages(self, dtype: DTypeLike) -> dict[str, Storage]:
        """Returns how `load` would hold each parameter, by its name. No weight is read."""
        specs = specs_of(describe_params(self.config))
        return {spec.name: held_as(spec, self.stored_as[spec.name], dtype) for spec in specs}

    def expected_storages(self, dtype: DTypeLike) -> dict[str, Storage]:
        """Returns `storages`, or an estimate from the config if files would have to be fetched."""
        if not self.files_to_fetch():
            return self.storages(dtype)
        storages = replace(self, dummy_seed=0).storages(dtype)
        declared = self.config_json.get("quantization_config") or {}
        # Dummy weights of V4 and V4.1 are always FP8 and FP4, whatever the config says.
        for name, storage in storages.items():
            if storage.quantized and not declared:
                storages[name] = Storage.BF16
            elif storage is Storage.FP4:
                if declared.get("moe_quant_algo") == "NVFP4" and not name.startswith("mtp."):
                    storages[name] = Storage.NVFP4
                elif declared.get("expert_dtype", self.config_json.get("expert_dtype")) == "fp8":
                    storages[name] = Storage.FP8
        if self.manifest:  # it lists every parameter except a draft head's
            for name, spec in by_name(describe_params(self.config.backbone)).items():
                storages[name] = held_as(spec, self.manifest.storage(name), dtype)
        return storages

    def files_to_fetch(self) -> list[str]:
        """Lists the hub's files that `load` and `engram_tables` need, and that are not yet here."""
        if not (self.folder and self.repo) or self.dummy_seed is not None:
            return []
        if self.manifest:
            needed = list(self.manifest.files)
        else:
            needed = inventory.needed_shards(self.folder, self.naming, self._is_unused)
        return [name for name in needed if not (self.folder / name).exists()]

    def engram_tables(
        self, tokenizer: str | None = None, loaded: engram.EngramTables | None = None
    ) -> engram.EngramTables | None:
        """Returns Engram's tables, or None if the model has none.

        A folder without a tokenizer takes the token map of `loaded`, or else of `tokenizer`.
        """
        if not self.config.engram:
            return None
        if self.dummy_seed is not None:
            return engram.dummy_tables(self.config, self.dummy_seed)
        if self.manifest:  # which vouches for the file, so that no type is checked
            self._fetch([ENGRAM_FILE])
            self.manifest.check_files([ENGRAM_FILE])
            stored = read_header(self.manifest.folder / ENGRAM_FILE)
            return engram.EngramTables(self.config, {x.name: x.mapped() for x in stored})
        assert self.folder
        wanted = table_tensors(self.config)
        tensors = self._inventory(lambda name: name not in wanted)
        token_map = engram.find_token_map(self.config, self.folder, tokenizer, loaded)
        return engram.checked_tables(self.config, tensors, token_map)

    def engram_tensors(self) -> list[Tensor]:
        """Returns the stored tensors of Engram's tables, for reading them without mapping them."""
        wanted = table_tensors(self.config)
        if self.dummy_seed is not None or not wanted:
            return []
        if self.manifest:
            self._fetch([ENGRAM_FILE])
            return [x for x in read_header(self.manifest.folder / ENGRAM_FILE) if x.name in wanted]
        tensors = self._inventory(lambda name: name not in wanted)
        return [replace(tensors[name], name=name) for name in wanted]

    def draft_tensors(self) -> list[Tensor]:
        """Returns the tensors of the draft heads, as they were released."""
        if self.dummy_seed is not None:
            return []
        if self.manifest:
            self._fetch(list(self.manifest.files))
            if DRAFT_FILE not in self.manifest.files:
                return []
            self.manifest.check_files([DRAFT_FILE])
            return [*read_header(self.manifest.folder / DRAFT_FILE)]
        return list(self._inventory(lambda name: not self.naming.is_draft(name)).tensors.values())

    def unread_tensors(self) -> list[Tensor]:
        """Returns the tensors that only other programs read, such as a vision tower's."""
        if self.dummy_seed is not None or self.manifest:  # which has none
            return []
        assert self.folder
        naming, depth = self.naming, len(self.config.layers)

        def is_unread(name: str) -> bool:
            if naming.is_draft(name):
                return naming.is_skipped(name)
            return layer_of(name) < depth and (naming.is_skipped(name) or self._is_unused(name))

        shards = inventory.shards_with(self.folder, lambda name: is_unread(naming.released(name)))
        self._fetch(shards)
        stored = (tensor for shard in shards for tensor in read_header(self.folder / shard))
        renamed = (replace(tensor, name=naming.released(tensor.name)) for tensor in stored)
        return [tensor for tensor in renamed if is_unread(tensor.name)]

    @cached_property
    def stored_as(self) -> dict[str, Storage]:
        """Says how each parameter is stored. Checking tens of thousands of headers is done once."""
        description = describe_params(self.config)
        if self.dummy_seed is not None:
            return {spec.name: spec.released for spec in specs_of(description)}
        released = specs_of(description.draft if self.manifest else description)
        stored = {spec.name: storage for spec, storage in self._released.check(released).items()}
        if manifest := self.manifest:
            stored |= {name: manifest.storage(name) for name in manifest.parameters}
        return stored

    @cached_property
    def _released(self) -> Inventory:
        """Holds the tensors that fill parameters: of a converted folder, only a draft head's."""
        if not self.manifest:
            return self._inventory(self._ignores)

        def why_missing(name: str) -> str:
            return f"{self.folder}: tensor {name} is missing. {NO_DRAFT_HEAD}"

        tensors = self.draft_tensors() if self.config.draft else []
        return Inventory(tensors, self.naming, lambda _: False, why_missing)

    def _inventory(self, ignored: Ignored) -> Inventory:
        assert self.folder
        self._fetch(inventory.needed_shards(self.folder, self.naming, ignored))
        return inventory.read_inventory(self.folder, self.naming, ignored)

    def _fetch(self, names: list[str]) -> None:
        if self.folder and self.repo and not all((self.folder / x).exists() for x in names):
            self._check_small_files(self.folder)
            hub.download(self.repo, names, self.commit)

    def _check_small_files(self, folder: Path) -> None:
        """Checks the manifest, index and tokenizer before hundreds of gigabytes are fetched."""
        if self.manifest:
            if self.config.draft and DRAFT_FILE not in self.manifest.files:
                raise CheckpointError(f"{folder} has no {DRAFT_FILE}. {NO_DRAFT_HEAD}")
            return
        if (folder / INDEX_FILE).exists():
            expected = specs_of(describe_params(self.config)), table_tensors(self.config)
            inventory.check_index(folder, self.naming, self._is_unused, *expected)
        if self.config.engram and (folder / TOKENIZER_FILE).exists():
            engram.find_token_map(self.config, folder, tokenizer=None, loaded=None)

    def _is_unused(self, name: str) -> bool:
        if self.naming.is_draft(name):
            return not self.config.draft
        # V4 with vision has a bias on layers that route by a table too, where nothing reads it.
        if name.endswith(".ffn.gate.bias") and (moe := self.config.mixtures.get(layer_of(name))):
            return moe.hashed
        return self.shortened and layer_of(name) >= len(self.config.layers)

    def _ignores(self, name: str) -> bool:
        """Says whether a tensor fills no parameter: it is unused, or is one of Engram's tables."""
        return self._is_unused(name) or (".engram." in name and name in table_tensors(self.config))
