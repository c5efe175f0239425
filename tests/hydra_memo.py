"""Spares Hydra from merging the same files again, which takes longer than a tiny run does.

Only what our packaged files and the stored options decide is remembered. Each command's own keys
are still parsed and applied, and a search path with a user's folder is always read afresh.
"""

import pickle
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from hydra._internal import config_loader_impl as loading
from hydra._internal.defaults_list import Overrides
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins


@contextmanager
def remembering():
    files, lists, merged, stored = {}, {}, {}, {}
    Plugins.instance()  # It loads each source's module anew, so the class can't be imported.
    packaged = SourcesRegistry.instance().resolve("pkg")
    read, store = packaged.load_config, ConfigStore.store
    make_list = loading.create_defaults_list
    merge = loading.ConfigLoaderImpl._compose_config_from_defaults_list

    def copy_of(memo, key, make):
        if key not in memo:
            memo[key] = pickle.dumps(make())
        return pickle.loads(memo[key])

    def read_once(source, config_path):
        return copy_of(files, (source.path, config_path), lambda: read(source, config_path))

    def note_stored(self, name, node, group=None, *args, **kwargs):
        stored[f"{group}={name}"] = repr(node)
        store(self, name, node, group, *args, **kwargs)

    def list_once(repo, config_name, overrides_list, **options):
        if any(source.scheme() == "file" for source in repo.get_sources()):
            return make_list(repo, config_name, overrides_list, **options)
        keys = Overrides(repo, overrides_list).config_overrides
        picks = [item.input_line for item in overrides_list if item not in keys]
        key = repr((config_name, options, [(p, stored.get(p.lstrip("+"))) for p in picks]))
        if key not in lists:
            lists[key] = make_list(repo, config_name, overrides_list, **options)
        return replace(lists[key], config_overrides=keys)

    def merge_once(loader, defaults, repo):
        for key, known in lists.items():
            if known.defaults is defaults:
                return copy_of(merged, key, lambda: merge(loader, defaults, repo))
        return merge(loader, defaults, repo)

    with ExitStack() as stack:
        for owner, name, stand_in in (
            (packaged, "load_config", read_once),
            (ConfigStore, "store", note_stored),
            # Hydra copies its store to compose, and only reads the copy.
            (ConfigStore, "__deepcopy__", lambda self, _: self),
            (loading, "create_defaults_list", list_once),
            (loading.ConfigLoaderImpl, "_compose_config_from_defaults_list", merge_once),
        ):
            stack.enter_context(patch.object(owner, name, stand_in, create=True))
        yield
