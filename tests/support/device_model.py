"""Random small clusters with every DRA feature mixed, and a brute-force allocator that knows only manifests."""

from collections import Counter

from tests.support.objects import DRA, DRIVER, ZONE, a_claim, a_class, a_node, a_request, a_slice, manifest

OTHER = "nic.example.com"
NODES = ("n1", "n2", "n3")
ATTRIBUTES = f'device.attributes["{DRIVER}"]'
SELECTORS = {
    f"{ATTRIBUTES}.?size.orValue(0) >= 1": lambda known: known.get("size", {"int": 0})["int"] >= 1,
    f"{ATTRIBUTES}.?size.orValue(0) != 1": lambda known: known.get("size", {"int": 0})["int"] != 1,
    f"{ATTRIBUTES}.size < 2": lambda known: known["size"]["int"] < 2,
}
LINK = "example.com/link"
TAINT = {"key": "broken", "effect": "NoSchedule"}
# Request policies, each with what is consumed when no amount is requested, and when 1, 2 and 3 are. None: forbidden.
POLICIES = [
    ({"default": "1"}, (1, 1, 2, 3)),
    ({"default": "2", "validValues": ["2"]}, (2, 2, 2, None)),
    ({"default": "2", "validRange": {"min": "2"}}, (2, 2, 2, 3)),
    ({"default": "1", "validRange": {"min": "1", "step": "2"}}, (1, 1, 3, 3)),
    ({"default": "1", "validRange": {"min": "1", "max": "2"}}, (1, 1, 2, None)),
]


class AllocatorError(Exception):
    """Kubernetes' allocator would report an error."""


def classes():
    return [a_class(), manifest(DRA, "DeviceClass", "any", spec={})]


def random_node(rng, name):
    return a_node(name, labels={ZONE: rng.choice("ab")})


def random_reach(rng):
    zone = {"key": ZONE, "operator": "In", "values": [rng.choice("ab")]}
    by_zone = {"nodeSelector": {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}}
    return rng.choice([*[{"nodeName": name} for name in NODES * 2], {"allNodes": True}, by_zone])


def random_device(rng, name, counted):
    attributes = {"uuid": {"string": f"id-{rng.random()}"}}
    if rng.random() < 0.93:
        attributes["size"] = {"int": rng.randrange(3)}
    if rng.random() < 0.93:
        attributes[LINK] = rng.choice([{"int": rng.randrange(3)}, {"ints": rng.sample(range(3), 2)}])
    device = {"name": name, "attributes": attributes}
    if rng.random() < 0.8:
        device["capacity"] = {"share": {"value": str(rng.choice([2, 4]))}}
    if rng.random() < 0.35:
        device["allowMultipleAllocations"] = True
        if "capacity" in device and rng.random() < 0.5:
            device["capacity"]["share"]["requestPolicy"] = rng.choice(POLICIES)[0]
    if counted and rng.random() < 0.7:
        counters = {name: {"value": str(rng.randint(1, 2))} for name in rng.sample("xy", rng.randint(1, 2))}
        device["consumesCounters"] = [{"counterSet": "chip", "counters": counters}]
    if rng.random() < 0.12:
        device["taints"] = [TAINT]
    if rng.random() < 0.06:
        device |= {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Failed"]}
    return device


def random_pool(rng, driver, pool):
    """The slices of a random pool. Their names depend only on the pool's, so a second call replaces them."""
    counted, parts, reach = rng.random() < 0.5, rng.randint(1, 2), random_reach(rng)
    slice_count = parts + 1 if counted else parts
    if rng.random() < 0.05:
        slice_count += 1  # The pool is incomplete.
    shape = {"pool": pool, "driver": driver, "slices": slice_count}
    slices = []
    for part in range(parts):
        devices = [random_device(rng, f"d{part}{index}", counted) for index in range(rng.randint(1, 3))]
        own = reach if rng.random() < 0.85 else random_reach(rng)
        if rng.random() < 0.1:
            own, devices = {"perDeviceNodeSelection": True}, [each | random_reach(rng) for each in devices]
        slices.append(_slice(devices, own, name=f"{pool}-{driver}-{part}", **shape))
    if counted:
        sets = [{"name": "chip", "counters": {name: {"value": str(rng.randint(2, 4))} for name in "xy"}}]
        slices.append(_slice([], reach, name=f"{pool}-{driver}-counters", sharedCounters=sets, **shape))
    return slices


def _slice(devices, reach, **fields):
    reach = dict(reach)
    return a_slice(reach.pop("nodeName", None), devices, **fields, **reach)


def random_rule(rng, name):
    selector = {"driver": DRIVER, "pool": rng.choice("pqr"), "device": rng.choice(["d00", "d01"])}
    selector = {key: value for key, value in selector.items() if rng.random() < 0.8}
    return manifest(
        "resource.k8s.io/v1alpha3", "DeviceTaintRule", name, spec={"deviceSelector": selector, "taint": TAINT}
    )


def random_cluster(rng):
    pools = rng.sample([(driver, pool) for driver in (DRIVER, OTHER) for pool in "pqr"], rng.randint(2, 5))
    slices = [each for driver, pool in pools for each in random_pool(rng, driver, pool)]
    rules = [random_rule(rng, "rule")] if rng.random() < 0.2 else []
    return [*classes(), *[random_node(rng, name) for name in NODES], *slices, *rules]


def random_claim(rng, name, admin_share=0.08):
    def exactly(admin):
        fields = {"device_class": rng.choice(["gpu", "any", "any"])}
        if rng.random() < 0.45:
            fields["capacity"] = {"requests": {"share": str(rng.randint(1, 3))}}
        if rng.random() < 0.3:
            fields["tolerations"] = [{"key": "broken", "operator": "Exists"}]
        if admin:
            fields["adminAccess"] = True
        selectors = rng.choices(list(SELECTORS), [4, 4, 1], k=1 if rng.random() < 0.4 else 0)
        return a_request("r", rng.choices([1, 2, 3, None], [12, 4, 1, 1])[0], *selectors, **fields)["exactly"]

    requests = [
        {"name": f"r{index}", "firstAvailable": [{"name": sub, **exactly(False)} for sub in "ab"]}
        if rng.random() < 0.25
        else {"name": f"r{index}", "exactly": exactly(rng.random() < admin_share)}
        for index in range(rng.choice([1, 1, 2]))
    ]
    constraint = {rng.choice(["matchAttribute", "distinctAttribute"]): LINK, "requests": rng.choice([[], ["r0"]])}
    return a_claim(name, *requests, constraints=[constraint] if rng.random() < 0.35 else [])


class BruteForce:
    """Tries every combination in Kubernetes' order, and checks each partial choice from scratch."""

    def __init__(self, objects, node, held, minor):
        """`held` lists the AllocationResults that other claims have. `minor` is the Kubernetes release."""
        self.minor = minor
        self.node = next(each for each in objects if each["kind"] == "Node" and each["metadata"]["name"] == node)
        self.rules = [each["spec"]["deviceSelector"] for each in objects if each["kind"] == "DeviceTaintRule"]
        self.held = [result for each in held for result in each["devices"]["results"] if "adminAccess" not in result]
        self.devices, self.totals, self.incomplete, reached = {}, {}, False, []
        pools = {}
        for each in sorted((o for o in objects if o["kind"] == "ResourceSlice"), key=lambda o: o["metadata"]["name"]):
            pools.setdefault((each["spec"]["driver"], each["spec"]["pool"]["name"]), []).append(each["spec"])
        for pool, specs in pools.items():
            here = []
            for spec in specs:
                for counters in spec.get("sharedCounters", []):
                    self.totals |= {(pool, name): int(each["value"]) for name, each in counters["counters"].items()}
                for device in spec["devices"]:
                    self.devices[*pool, device["name"]] = device
                    if self._reaches(spec) or self._reaches(device):
                        here.append((*pool, device["name"]))
            if len(specs) != specs[0]["pool"]["resourceSliceCount"]:
                self.incomplete |= bool(here) or any(map(self._reaches, specs))
            else:
                reached.append((any("bindingConditions" in self.devices[key] for key in here), pool, here))
        self.order = [key for _, _, here in sorted(reached) for key in here]

    def allocate(self, claims):
        """[(request, driver, pool, device)], or None. Raises AllocatorError."""
        self.requests, self.all_mode_devices = [], {}
        for number, claim in enumerate(claims):
            for request in claim["spec"]["devices"]["requests"]:
                subrequests = [
                    (f"{request['name']}/{subrequest['name']}", subrequest)
                    for subrequest in request.get("firstAvailable", [])
                ]
                subrequests = subrequests or [(request["name"], request["exactly"])]
                self.requests.append([(number, name, subrequest) for name, subrequest in subrequests])
        self.constraints = [claim["spec"]["devices"]["constraints"] for claim in claims]
        for number, name, subrequest in (
            each for subrequests in self.requests for each in subrequests if "count" not in each[2]
        ):
            if self.incomplete:
                if self.minor >= 38:
                    return None
                raise AllocatorError
            members = [
                key
                for key in self.order
                if self._selects(subrequest, key) and self._has_capacity(subrequest, key, [], if_empty=self.minor >= 37)
            ]
            self.all_mode_devices[number, name] = members
        picks = self._request(0, [])
        return picks and [(name, *key) for _, name, _, key in picks]

    def _request(self, index, picks):
        if index == len(self.requests):
            return picks
        for number, name, subrequest in self.requests[index]:
            if "count" in subrequest:
                found = self._extend(index, (number, name, subrequest), subrequest["count"], 0, picks)
            else:
                more = [(number, name, subrequest, key) for key in self.all_mode_devices[number, name]]
                allowed = all(self._allows([*picks, *more[:at]], pick) for at, pick in enumerate(more))
                found = self._request(index + 1, picks + more) if more and allowed else None
            if found:
                return found
        return None

    def _extend(self, index, request, count, start, picks):
        if not count:
            return self._request(index + 1, picks)
        for at, key in list(enumerate(self.order))[start:]:
            pick = (*request, key)
            if self._in_use(picks, pick) or not self._selects(request[2], key) or not self._allows(picks, pick):
                continue
            if found := self._extend(index, request, count - 1, at + 1, [*picks, pick]):
                return found
        return None

    def _reaches(self, spec):
        terms = spec.get("nodeSelector", {}).get("nodeSelectorTerms", [])
        zones = [term["matchExpressions"][0]["values"][0] for term in terms]
        metadata = self.node["metadata"]
        return "allNodes" in spec or spec.get("nodeName") == metadata["name"] or metadata["labels"][ZONE] in zones

    def _selects(self, subrequest, key):
        if subrequest["deviceClassName"] == "gpu" and key[0] != DRIVER:
            return False
        known = self.devices[key]["attributes"] if key[0] == DRIVER else {}
        try:
            return all(SELECTORS[each["cel"]["expression"]](known) for each in subrequest.get("selectors", []))
        except KeyError:
            raise AllocatorError from None

    def _holds(self, key):
        return [each for each in self.held if (each["driver"], each["pool"], each["device"]) == key]

    def _shareable(self, key):
        return "allowMultipleAllocations" in self.devices[key]

    def _in_use(self, picks, pick):
        number, _, subrequest, key = pick
        if self._shareable(key):
            return False
        choosers = [each[0] for each in picks if each[3] == key]
        if number in choosers or "adminAccess" in subrequest:
            return number in choosers
        return any(each[3] == key for each in self._consuming(picks)) or bool(self._holds(key))

    def _consuming(self, picks):
        return [each for each in picks if self.minor < 38 or "adminAccess" not in each[2]]

    def _has_capacity(self, subrequest, key, picks, if_empty=False):
        if "capacity" not in self.devices[key]:
            return "capacity" not in subrequest
        share = self.devices[key]["capacity"]["share"]
        total = int(share["value"])
        if self.minor >= 38 and "adminAccess" in subrequest:
            return "capacity" not in subrequest or int(subrequest["capacity"]["requests"]["share"]) <= total
        takes = next((takes for policy, takes in POLICIES if policy == share.get("requestPolicy")), (total, 1, 2, 3))
        subrequests = [subrequest] + [each[2] for each in picks if each[3] == key and self._shareable(key)]
        used = [takes[int(each["capacity"]["requests"]["share"]) if "capacity" in each else 0] for each in subrequests]
        if not if_empty:
            used += [int(each.get("consumedCapacity", {"share": 0})["share"]) for each in self._holds(key)]
        return None not in used and sum(used) <= total

    def _allows(self, picks, pick):
        _, _, subrequest, key = pick
        named = dict(zip(("driver", "pool", "device"), key, strict=True))
        tainted = "taints" in self.devices[key] or any(rule.items() <= named.items() for rule in self.rules)
        return (
            not self._in_use(picks, pick)
            and (not tainted or "tolerations" in subrequest)
            and self._has_capacity(subrequest, key, self._consuming(picks))
            and self._counters_hold(self._consuming([*picks, pick]))
            and self._constraints_hold([*picks, pick])
        )

    def _counters_hold(self, picks):
        keys = [*{(each["driver"], each["pool"], each["device"]) for each in self.held}, *[each[3] for each in picks]]
        consumed_total = Counter()
        for key, times in Counter(keys).items():
            for consumed in self.devices[key].get("consumesCounters", []):
                for name, amount in consumed["counters"].items():
                    consumed_total[key[:2], name] += int(amount["value"]) * (1 if self._shareable(key) else times)
        return all(amount <= self.totals[counter] for counter, amount in consumed_total.items())

    def _constraints_hold(self, picks):
        for number, constraints in enumerate(self.constraints):
            for constraint in constraints:
                bound = [
                    self.devices[key]["attributes"].get(LINK, {"ints": []})
                    for claim, name, _, key in picks
                    if claim == number and (not constraint["requests"] or name[:2] in constraint["requests"])
                ]
                sets = [set(each["ints"]) if "ints" in each else {each["int"]} for each in bound]
                if "distinctAttribute" in constraint:
                    holds = all(sets) and sum(map(len, sets)) == len(set().union(*sets))
                else:
                    holds = not sets or set.intersection(*sets)
                if not holds:
                    return False
        return True
