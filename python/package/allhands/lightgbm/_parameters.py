"""Resolves the aliases of LightGBM's parameters, checks that the ranks agree on the parameters, and
refuses the parameters that a group cannot honour."""

from functools import cache
from operator import itemgetter

from ._group import Group
from ._private import Params, basic

# `network` gives this as the parameter `machines`, and our wrappers remove it again inside the block. A
# worker process has no wrappers, so LightGBM sees the value there, finds no machine in it, and fails.
# Without the value, LightGBM would silently train in that process on one rank's rows.
ONLY_IN_THE_BLOCK = "train-only-inside-the-block-of-allhands.lightgbm.network"
# These parameters do not change the model, or are compared in another form.
_MAY_DIFFER = {
    *("num_threads", "force_col_wise", "force_row_wise", "histogram_pool_size"),
    *("device_type", "gpu_platform_id", "gpu_device_id", "gpu_device_id_list"),
    *("num_gpu", "verbosity", "local_listen_port", "time_out", "two_round"),
    *("data", "valid", "input_model", "output_model", "output_result"),
    *("is_enable_sparse", "enable_bundle", "categorical_feature"),
}
_OBJECTIVE_ALIASES = {
    **dict.fromkeys(["regression_l2", "mean_squared_error", "mse", "l2"], "regression"),
    **dict.fromkeys(["l2_root", "root_mean_squared_error", "rmse"], "regression"),
    **dict.fromkeys(["mean_absolute_error", "l1", "mae"], "regression_l1"),
    "mean_absolute_percentage_error": "mape",
    "xentropy": "cross_entropy",
    "xentlambda": "cross_entropy_lambda",
}
# These objectives set each leaf to a quantile of its rows' residuals.
QUANTILE_OBJECTIVES = {"regression_l1", "quantile", "mape"}


@cache
def _aliases() -> dict[str, tuple[str, int]]:
    """Maps each alias to its main name and to its place in LightGBM's order of preference."""
    names = basic._ConfigAliases._get_all_param_aliases()
    return {it: (main, at) for main in names for at, it in enumerate(names[main])}


class Settings(dict[str, str]):
    """The parameters that LightGBM knows, by their main names and as the text that it reads."""

    def __init__(self, params: Params | None) -> None:
        given = params or {}
        known = [
            (_aliases()[key], it) for key, it in given.items() if key in _aliases()
        ]
        for (name, _), value in sorted(known, key=itemgetter(0)):
            if value is not None:
                self.setdefault(name, basic._param_dict_to_str({"": value})[1:])

    def word(self, name: str, default: str = "") -> str:
        return (self.get(name) or default).lower()

    def number(self, name: str, default: float) -> float:
        return float(self.get(name) or default)

    def integers(self, name: str) -> list[int]:
        return [int(it) for it in self.word(name).split(",") if it]

    def is_on(self, name: str, default: bool = False) -> bool:
        return self.word(name, str(default)) in ("true", "+")

    def only(self, *names: str) -> Params:
        return {name: self[name] for name in names if name in self}

    @property
    def objective(self) -> str:
        name = self.word("objective", "regression")
        return _OBJECTIVE_ALIASES.get(name, name)

    @property
    def is_forest(self) -> bool:
        return self.word("boosting") in ("rf", "random_forest")


def replace(params: Params | None, changes: Params) -> Params:
    """A copy of `params` with the changes, and without the aliases of what has changed."""
    outdated = basic._ConfigAliases.get(*changes)
    return {k: v for k, v in (params or {}).items() if k not in outdated} | changes


def agree(group: Group, params: Params | None) -> Params:
    """Checks that the ranks' parameters are the same, and returns them with rank 0's seeds."""
    # A set, as in `"metric": {"l1", "l2"}`, has another order in each process.
    params = {
        name: sorted(it) if isinstance(it, set) else it
        for name, it in (params or {}).items()
        if name != "machines" or it != ONLY_IN_THE_BLOCK
    }
    settings = Settings(params)
    group.refuse(find_unsupported(settings))
    # The ranks must sample the same features. Any seed will do, so all ranks take rank 0's seeds.
    ours = {name: it for name, it in settings.items() if name.endswith("seed")}
    seeds = group.comm.broadcast_value(ours)
    compared = settings.keys() - _MAY_DIFFER - ours.keys()
    group.agree(
        {f"the parameter `{name}`": settings[name] for name in sorted(compared)}
    )
    if seeds == ours:
        return params
    return replace(params, dict.fromkeys(ours) | seeds)


def find_unsupported(settings: Settings) -> str | None:
    """Says why a group cannot train the model of the pooled rows with these settings."""
    if settings.word("tree_learner") == "serial":
        return (
            "with `tree_learner` set to `serial`, each rank would train a model of its own "
            "rows. Leave the parameter out, or train outside the block"
        )
    if settings.get("machines") not in (None, "", ONLY_IN_THE_BLOCK):
        return (
            "`machines` would replace the group by LightGBM's own sockets. Leave it out"
        )
    if settings.is_on("linear_tree"):
        return "`linear_tree` cannot be used, since LightGBM fits it to one rank's rows"
    if settings.get("forcedbins_filename"):
        return (
            "`forcedbins_filename` cannot be used, since LightGBM gives the bins to the "
            "wrong columns when it has several machines"
        )
    if settings.get("interaction_constraints"):
        return (
            "`interaction_constraints` cannot be used, since LightGBM reads outside its "
            "memory for them when it has several machines"
        )
    for name in "cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled":
        if settings.get(name):
            return f"`{name}` cannot be used, since LightGBM works it out on each rank alone"
    if settings.word("monotone_constraints_method", "basic") != "basic":
        return (
            "`monotone_constraints_method` must be `basic`, since the other methods need "
            "the histograms of all features on one rank"
        )
    if settings.objective in QUANTILE_OBJECTIVES and (
        settings.word("boosting", "gbdt") not in ("gbdt", "gbrt")
        or settings.word("data_sample_strategy") == "goss"
        or settings.is_on("reg_sqrt")
    ):
        return (
            f"the objective `{settings.objective}` cannot be combined with DART, GOSS, a "
            "random forest or `reg_sqrt`, where LightGBM averages the ranks' own quantiles"
        )
    return None
