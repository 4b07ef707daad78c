"""Applies DeviceTaintRules, with which an administrator adds taints to the devices that drivers publish.

The device index keeps the rules here. When a pool is rebuilt, it asks which taints they add to each of its devices.
"""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.model.claims import DeviceClass
from moorage_server.model.features import Feature, Features
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import Device, DeviceTaintRule
from moorage_server.plugins.dra.cel import SelectorFailed, SelectorInvalid, compile_selector


class TaintRules:
    """The cluster's rules. `classes` is the device index's live table, since a rule may select by DeviceClass."""

    def __init__(self, classes: Mapping[str, DeviceClass]) -> None:
        self._classes = classes
        self._by_pool: dict[str | None, dict[str, DeviceTaintRule]] = {}
        """By the pool that a rule selects (None for any pool), and then by the rule's name."""

    def put(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        """Record that a rule was created (`old` is None), updated, or deleted (`new` is None)."""
        if old is not None:
            del self._by_pool[old.pool][old.meta.name]
            if not self._by_pool[old.pool]:
                del self._by_pool[old.pool]
        if new is not None:
            self._by_pool.setdefault(new.pool, {})[new.meta.name] = new

    def naming_class(self, name: str) -> list[DeviceTaintRule]:
        """The rules whose device selector names this DeviceClass."""
        return [rule for rules in self._by_pool.values() for rule in rules.values() if rule.device_class == name]

    def added(self, driver: str, pool: str, device: Device, features: Features) -> tuple[Taint, ...]:
        """The taints that the rules add to this device's own, in the order of the rules' names."""
        if not self._by_pool or not features.on(Feature.DEVICE_TAINT_RULES):
            return ()
        return tuple(rule.taint for rule in self._rules_for(pool) if self._applies(rule, driver, device, features))

    def unsupported(self, driver: str, pool: str, device: Device, features: Features) -> list[str]:
        """The fields that Moorage cannot evaluate in the rules that may apply to this device."""
        if not features.on(Feature.DEVICE_TAINTS) or not features.on(Feature.DEVICE_TAINT_RULES):
            return []
        return [
            f"{path} of DeviceTaintRule {rule.meta.name}"
            for rule in self._rules_for(pool)
            if rule.unsupported and self._applies(rule, driver, device, features)
            for path in rule.unsupported
        ]

    def any_unsupported(self, pool: str) -> bool:
        return bool(self._by_pool) and any(rule.unsupported for rule in self._rules_for(pool))

    def _rules_for(self, pool: str) -> list[DeviceTaintRule]:
        rules = {**self._by_pool.get(None, {}), **self._by_pool.get(pool, {})}
        return [rule for _, rule in sorted(rules.items())]

    def _applies(self, rule: DeviceTaintRule, driver: str, device: Device, features: Features) -> bool:
        # A rule without a deviceSelector matches nothing. Within a selector, an unset field matches anything.
        if not rule.selects or rule.driver not in (None, driver) or rule.device not in (None, device.name):
            return False
        expressions = rule.selectors
        if rule.device_class is not None:
            if (device_class := self._classes.get(rule.device_class)) is None:
                return False
            expressions = device_class.selectors + expressions
        try:
            return all(compile_selector(expression, features).matches(driver, device) for expression in expressions)
        except (SelectorFailed, SelectorInvalid):
            # A failing selector matches nothing, as in Kubernetes 1.34, the last version whose rules have selectors.
            return False
