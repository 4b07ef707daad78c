"""Hard device problems for which it is known by construction whether they fit.

A family is a function of (builder, rng, fits, scale). It adds a problem that only just fits, or only just does not.
"""

from moorage_server.plugins.dra.search import (
    MAX_DEVICES_PER_CLAIM,
    Constraint,
    Option,
    SearchDevice,
    SearchProblem,
    SearchRequest,
)

PLACEMENTS = {
    "1g": [(start, 1, 1) for start in range(7)],
    "2g": [(start, 2, 2) for start in (0, 2, 4)],
    "3g": [(0, 4, 3), (4, 4, 3)],
    "7g": [(0, 8, 7)],
}
"""(first memory slice, slices, compute engines)."""


class ProblemBuilder:
    """Collects devices, counters and claims, and turns them into a SearchProblem."""

    def __init__(self):
        self.devices: list[SearchDevice] = []
        self.attributes, self.counters, self.claims = [], [], []

    def add(self, count=1, device=None, **attributes):
        self.devices += [device or SearchDevice()] * count
        self.attributes += [attributes] * count
        return list(range(len(self.devices) - count, len(self.devices)))

    def add_gpu(self, engines=False):
        """A GPU that can be partitioned. Returns its units by profile."""
        base = len(self.counters)
        self.counters += [1] * 8 + [7]
        found = {}
        for profile, placements in PLACEMENTS.items():
            for start, width, compute in placements:
                draws = [(base + start + at, 1) for at in range(width)] + [(base + 8, compute)] * engines
                found.setdefault(profile, []).extend(
                    self.add(device=SearchDevice(consumes_counters=tuple(draws)), parent=base)
                )
        return found

    def claim(self, *requests, match=(), distinct=()):
        """A request is (count, units), (count, units, need), or a list of those."""
        self.claims.append(([r if isinstance(r, list) else [r] for r in requests], match, distinct))

    def add_requests(self, requests):
        """Put unconstrained requests in as many claims as they need."""
        batch = []
        for request in requests:
            if sum(own[0] for own in batch) + request[0] > MAX_DEVICES_PER_CLAIM:
                self.claim(*batch)
                batch = []
            batch.append(request)
        self.claim(*batch)

    def problem(self, rng=None):
        """With `rng`, units are renumbered and claims and requests reordered, which keeps the verdict."""
        order, claims = list(range(len(self.devices))), self.claims
        if rng:
            rng.shuffle(order)
            claims = [(rng.sample(own, len(own)), *rules) for own, *rules in rng.sample(claims, len(claims))]
        number = {device: at for at, device in enumerate(order)}
        requests, constraints = [], []
        for claim, (wanted, match, distinct) in enumerate(claims):
            first = len(constraints)
            constraints += [Constraint(name in distinct, self._values(name, order)) for name in (*match, *distinct)]
            for options in wanted:
                own = []
                for count, devices, *need in options:
                    candidates = tuple(sorted(number[device] for device in devices))
                    own.append(
                        Option(count, candidates, tuple(need) * len(devices), tuple(range(first, len(constraints))))
                    )
                requests.append(SearchRequest(claim, tuple(own)))
        return SearchProblem(
            tuple(self.devices[u] for u in order), tuple(requests), tuple(self.counters), tuple(constraints)
        )

    def _values(self, name, order):
        values = [self.attributes[device].get(name, ()) for device in order]
        return tuple(frozenset(value if isinstance(value, tuple) else [value]) for value in values)


def flatten(groups):
    return [device for group in groups for device in group]


def one_short(builder, rng, fits, scale):
    count = rng.randint(20, 32)
    builder.claim((count, rng.sample(builder.add(70 * scale), count - 1 + fits)))


def staircase(builder, rng, fits, scale):
    steps = rng.randint(20, 32) * scale
    devices = builder.add(steps + 14)
    ends = list(range(steps, 0, -1))
    ends[rng.randrange(steps - 1)] -= not fits
    builder.add_requests((1, devices[:end]) for end in ends)


def pigeonhole(builder, rng, fits, scale):
    groups = [builder.add(6) for _ in range(4 * scale)]
    groups[0] = groups[0][not fits :]
    builder.add_requests((6, set(flatten([own, *rng.sample(groups, 2)]))) for own in groups)


def hall_set(builder, rng, fits, scale):
    tight = rng.randint(9, 14) * scale
    devices = builder.add(56 * scale)
    loose = [(1, {own, *rng.sample(devices, 16), *rng.sample(devices[:tight], 5)}) for own in devices[-16 * scale :]]
    builder.add_requests(loose + [(1, devices[: tight - 1 + fits])] * tight)


def across_claims(builder, rng, fits, scale):
    counts = [rng.randint(12, 32) for _ in range(3 * scale)]
    devices = builder.add(sum(counts) - 1 + fits)
    for count in counts[:-1]:
        builder.claim((count, devices))
    builder.claim((counts[-1], devices[: counts[-1] + 2]))


def gang_count(builder, rng, fits, scale):
    members, each = rng.randint(6, 12) * scale, rng.randint(2, 8)
    devices = builder.add(members * each - 1 + fits)
    start = rng.choice([0, len(devices) // 2])
    for _ in range(members - 1):
        builder.claim((each, devices))
    builder.claim((each, devices[start : start + each]))


def gang_groups(builder, rng, fits, scale):
    members, each = rng.randint(6, 12) * scale, rng.randint(3, 6)
    groups = [builder.add(rng.randint(each, 2 * each - 1), numa=n) for n in range(members - 1)]
    groups.append(builder.add(each - 1 + fits, numa=members))
    for _ in range(members - 1):
        builder.claim((each, flatten(groups)), match=["numa"])
    builder.claim((each, groups[0]), match=["numa"])


def gang_mixed_sizes(builder, rng, fits, scale):
    nodes = rng.randint(4, 7) * scale
    devices = flatten(builder.add(9 - (not fits and not n), numa=n) for n in range(nodes))
    for count in sorted(flatten(rng.choice([(2, 3, 4), (4, 5), (2, 2, 5), (3, 3, 3)]) for _ in range(nodes))):
        builder.claim((count, devices), match=["numa"])


def gang_gpus_and_nics(builder, rng, fits, scale):
    members = rng.randint(6, 10) * scale
    gpus, nics = [], []
    for switch in range(members - 1 + fits):
        spare = rng.random() < 0.5
        gpus += builder.add(2 + 3 * spare, switch=switch)
        nics += builder.add(3 - 2 * spare, switch=switch)
    for _ in range(members - 1):
        builder.claim((2, gpus), (1, nics), match=["switch"])
    builder.claim((2, gpus[:2]), (1, nics), match=["switch"])


def gang_rails(builder, rng, fits, scale):
    members, rails = rng.randint(4, 8) * scale, rng.randint(4, 8)
    groups = [builder.add(members + 2, rail=rail) for rail in range(rails - 1)]
    groups.append(builder.add(members - 1 + fits, rail=rails))
    for _ in range(members - 1):
        builder.claim((rails, flatten(groups)), distinct=["rail"])
    builder.claim((rails, [group[0] for group in groups]), distinct=["rail"])


def gang_shared_rails(builder, rng, fits, scale):
    nics = rng.randint(4, 6) * scale
    devices = flatten(
        builder.add(1, SearchDevice(True, (100 - (not fits and not n),)), rail=n // 2) for n in range(2 * nics)
    )
    for need in (15, 35, 50):
        for _ in range(nics):
            builder.claim((2, devices, (need,)), distinct=["rail"])


def gang_partitions(builder, rng, fits, scale):
    gpus = [builder.add_gpu(engines=True) for _ in range(rng.randint(4, 8) * scale)]
    small, medium, large = (flatten(gpu[profile] for gpu in gpus) for profile in ("1g", "2g", "3g"))
    for _ in range(len(gpus) + 1 - fits):
        builder.claim((2, small), (1, medium), match=["parent"])
    for _ in gpus:
        builder.claim((1, large))


def match_small_groups(builder, rng, fits, scale):
    count = rng.randint(12, 30)
    devices = flatten(builder.add(count - 1, fabric=n) for n in range(6 * scale)) + builder.add(
        int(fits), fabric=6 * scale - 1
    )
    builder.claim((count, devices), match=["fabric"])


def match_two_kinds(builder, rng, fits, scale):
    gpus, nics = [], []
    for switch in range(6 * scale):
        gpus += builder.add(11 + 4 * (switch % 2), switch=switch)
        nics += builder.add(8 - 4 * (switch % 2), switch=switch)
    builder.claim((12, gpus), (5, nics + builder.add(int(fits), switch=6 * scale - 1)), match=["switch"])


def distinct_few_values(builder, rng, fits, scale):
    count = rng.randint(12, 32)
    rails = [builder.add(rng.randint(3, 6) * scale, rail=rail) for rail in range(count - 1 + fits)]
    builder.claim((count - 1, flatten(rails)), (1, rails[0]), distinct=["rail"])


def distinct_hall_set(builder, rng, fits, scale):
    loose, tight = rng.randint(8, 16), rng.randint(8, 16)
    rails = [builder.add(rng.randint(3, 5) * scale, rail=rail) for rail in range(loose + tight + 3)]
    builder.claim(*[(1, flatten(rails))] * loose, *[(1, flatten(rails[: tight - 1 + fits]))] * tight, distinct=["rail"])


def distinct_twice(builder, rng, fits, scale):
    size, tight = rng.randint(10, 16), rng.randint(5, 8)
    spans = [tight - 1 + fits if row >= size - tight else size for row in range(size)]
    devices = flatten(builder.add(1, row=row, column=column) for row in range(size) for column in range(spans[row]))
    builder.claim((size, devices), distinct=["row", "column"])


def distinct_lists(builder, rng, fits, scale):
    count = rng.randint(8, 14)
    values = range(2 * count - 1 + fits)
    pairs = [tuple(rng.sample(values, 2)) for _ in range(20 * scale)] + [(v - 1, v) for v in values[1::2]]
    builder.claim((count, flatten(builder.add(1, links=pair) for pair in pairs)), distinct=["links"])


def alternatives_by_model(builder, rng, fits, scale):
    count, each = 8 * scale, rng.randint(2, 4)
    models = [builder.add(rng.randint(each, 2 * each - 1)) for _ in range(count - 1)] + [builder.add(each - 1 + fits)]
    for first in range(0, count, 8):
        builder.claim(*[[(each, own) for own in models[: count - at][-8:]] for at in range(first, first + 8)])


def alternatives_by_count(builder, rng, fits, scale):
    least = [rng.randint(1, 4) for _ in range(8 * scale)]
    devices = builder.add(sum(least) - 1 + fits)
    for first in range(0, len(least), 8):
        builder.claim(*[[(count + more, devices) for more in range(7, -1, -1)] for count in least[first : first + 8]])


def alternatives_big_or_small(builder, rng, fits, scale):
    members = rng.randint(8, 12) * scale
    served = rng.randint(3, members - 3)
    big, small = builder.add(2 * served + 1), builder.add(3 * (members - served) - 1 + fits)
    for _ in range(members - 1):
        builder.claim([(2, big), (3, small)])
    builder.claim((2, big))


def packing_full(builder, rng, fits, scale):
    bins, small, medium = rng.randint(4, 10) * scale, rng.randint(15, 22), rng.randint(23, 31)
    sizes = [small, medium, 96 - small - medium] * bins
    sizes[0] += not fits
    devices = builder.add(bins, SearchDevice(True, (96 << 30,)))
    builder.add_requests((1, devices, (size << 30,)) for size in sorted(sizes))


def packing_many_sizes(builder, rng, fits, scale):
    bins = rng.randint(4, 7) + scale
    pairs = [(rng.randint(18, 36), rng.randint(18, 36)) for _ in range(bins)]
    sizes = flatten((one, other, 96 - one - other) for one, other in pairs)
    sizes[0] += not fits
    devices = builder.add(bins, SearchDevice(True, (96,)))
    builder.add_requests((1, devices, (size,)) for size in sorted(sizes))


def packing_pairs(builder, rng, fits, scale):
    bins, variation = rng.randint(5, 15) * scale, rng.choice([0, 5])
    sizes = [28 + rng.randint(0, variation) for _ in range(bins + 1 - fits)] + [
        42 + rng.randint(0, variation) for _ in range(bins)
    ]
    devices = builder.add(bins, SearchDevice(True, (80,)))
    builder.add_requests((1, devices, (size,)) for size in sorted(sizes))


def packing_two_capacities(builder, rng, fits, scale):
    bins = rng.randint(4, 8) * scale
    devices = builder.add(bins, SearchDevice(True, (80, 100)))
    needs = [(10, 45)] * bins + [(25, 35)] * bins + [(45, 20)] * (bins - 1) + [(45, 21 - fits)]
    builder.add_requests((1, devices, need) for need in needs)


def _tiling(builder, rng, tilings, extra):
    gpus = [builder.add_gpu(engines=rng.random() < 0.5) for _ in tilings]
    counts = [sum(column) for column in zip(*tilings, (extra, 0, 0), strict=True)]
    for count, profile in zip(counts, ("1g", "2g", "3g"), strict=True):
        for done in range(0, count, 32):
            builder.claim((min(32, count - done), flatten(gpu[profile] for gpu in gpus)))


def tiling_full(builder, rng, fits, scale):
    tilings = [rng.choice([(4, 0, 1), (2, 1, 1), (0, 2, 1), (0, 0, 2)]) for _ in range(rng.randint(4, 8) * scale)]
    _tiling(builder, rng, tilings, not fits)


def tiling_stranded(builder, rng, fits, scale):
    tilings = [rng.choice([(4, 0, 1), (2, 1, 1), (0, 2, 1)]) for _ in range(rng.randint(3, 6) * scale)]
    _tiling(builder, rng, tilings + [rng.choice([(7, 0, 0), (3, 2, 0), (1, 3, 0)])] * scale, not fits)


def power_budget(builder, rng, fits, scale):
    count, counter = rng.randint(12, 24), len(builder.counters)
    watts = sorted((rng.randint(200, 700) for _ in range(30 * scale)), reverse=True)
    builder.counters.append(sum(watts[-count:]) - 1 + fits)
    builder.claim((count, flatten(builder.add(1, SearchDevice(consumes_counters=((counter, own),))) for own in watts)))


def match_and_distinct(builder, rng, fits, scale):
    members, rails = rng.randint(4, 8) * scale, rng.randint(5, 8)
    switches = []
    for switch in range(members + 2):
        own = rails if switch < members - 1 + fits else rails - 1
        switches.append(flatten(builder.add(1 if not rail else 3, switch=switch, rail=rail) for rail in range(own)))
    for _ in range(members - 1):
        builder.claim((rails, flatten(switches)), match=["switch"], distinct=["rail"])
    builder.claim((rails, switches[0]), match=["switch"], distinct=["rail"])


def alternatives_overlapping(builder, rng, fits, scale):
    count = 8 * scale
    models = [builder.add(rng.randint(4, 7), numa=n) for n in range(count - 1)] + [builder.add(3 + fits, numa=count)]
    for at in range(count):
        others = [flatten(rng.sample(models, 2)) for _ in range(3)]
        builder.claim([(4, devices) for devices in (*others, models[at])], match=["numa"])


def alternatives_on_rails(builder, rng, fits, scale):
    count = rng.randint(5, 8)
    rails = [builder.add(4 * scale, rail=rail) for rail in range(2 * count - 1 + fits)]
    wanted = [
        [(2, flatten(rng.sample(rails, 3))) for _ in range(3)] + [(2, flatten(rails[2 * at : 2 * at + 3]))]
        for at in range(count)
    ]
    builder.claim(*[[o for o in own if len(o[1]) > 4 * scale] for own in wanted], distinct=["rail"])


def alternatives_of_partitions(builder, rng, fits, scale):
    gpus = [builder.add_gpu() for _ in range(rng.randint(1, 2) + scale)]
    small, medium, large = (flatten(gpu[profile] for gpu in gpus) for profile in ("1g", "2g", "3g"))
    for _ in range(2 * len(gpus) - 1):
        builder.claim([(4, small), (2, medium), (1, large)])
    builder.claim((5 - fits, small))


def alternatives_of_shares(builder, rng, fits, scale):
    bins = rng.randint(4, 8) * scale
    devices = builder.add(bins, SearchDevice(True, (80,)))
    for _ in range(2 * bins):
        builder.claim([(1, devices, (60,)), (1, devices, (30,)), (2, devices, (15,))])
    for at in range(bins):
        builder.claim((1, devices, (20 + (not fits and not at),)))


def gang_groups_with_selectors(builder, rng, fits, scale):
    members = rng.randint(6, 10) * scale
    groups = [builder.add(7, numa=n) for n in range(members - 1)] + [builder.add(3 + fits, numa=members)]
    for own in groups:
        builder.claim((4, {*own[:4], *rng.sample(flatten(groups), 5 * members)}), match=["numa"])
    builder.add_requests((1, {own[-1], *rng.sample(flatten(groups), 6)}) for own in groups[:-1])


FAMILIES = [
    one_short, staircase, pigeonhole, hall_set, across_claims, gang_count, gang_groups, gang_mixed_sizes,
    gang_gpus_and_nics, gang_rails, gang_shared_rails, gang_partitions, match_small_groups, match_two_kinds,
    distinct_few_values, distinct_hall_set, distinct_twice, distinct_lists, alternatives_by_model,
    alternatives_by_count, alternatives_big_or_small, packing_full, packing_many_sizes, packing_pairs,
    packing_two_capacities, tiling_full, tiling_stranded, power_budget, match_and_distinct,
    alternatives_overlapping, alternatives_on_rails, alternatives_of_partitions, alternatives_of_shares,
    gang_groups_with_selectors,
]  # fmt: skip


def mixture(builder: ProblemBuilder, rng, fits, scale, linked=False):
    """Three families side by side, with idle devices. If `linked`, two more requests accept any plain device."""
    for at, family in enumerate(rng.sample(FAMILIES, 3)):
        family(builder, rng, fits or at > 0, scale)
    builder.add(rng.randint(3, 9))
    if linked:
        plain = [number for number, device in enumerate(builder.devices) if not device.shareable]
        builder.claims.insert(0, ([[(1, plain)], [(2, plain)]], (), ()))


def planted(builder, rng, claims):
    """Claims that use every feature on the same devices. Each is built around devices set aside for it, so they fit."""
    hardware = rng.sample(["whole", "shared", "partitioned"], rng.choice([1, 1, 2, 3]))
    features = {name for name in ("match", "distinct", "alternatives", "selectors") if rng.random() < 0.5}
    pools, set_aside = {}, []
    for number in range(2 * claims):
        numa, kind = number // 2 if rng.random() < 0.8 else 0, rng.choice(hardware)
        if kind == "partitioned":
            gpu = builder.add_gpu()
            tiling = rng.choice([("1g", "1g", "2g", "3g"), ("3g", "3g"), ("2g", "2g", "3g"), ("7g",)])
            own = [(profile, gpu[profile][0], ()) for profile in tiling]
            for profile, devices in gpu.items():
                pools.setdefault(profile, []).extend(devices)
            added = flatten(gpu.values())
        elif kind == "shared":
            added = builder.add(1, SearchDevice(True, (80,)))
            own = [
                (kind, added[0], ((size,),)) for size in rng.choice([(40, 40), (20, 20, 40), (10, 30, 35), (30, 45)])
            ]
        else:
            added = builder.add(rng.randint(2, 4))
            own = [(kind, device, ()) for device in added]
        pools.setdefault(kind, []).extend(added)
        for device in added:
            builder.attributes[device] = {"numa": numa, "rail": number % 8}
        set_aside += [item for item in own if rng.random() < 0.95]
    rng.shuffle(set_aside)
    while set_aside:
        rule = rng.choice([None, *sorted(features & {"match", "distinct"})])
        mine = [set_aside.pop()]
        for item in list(set_aside):
            attributes, others = builder.attributes[item[1]], [builder.attributes[device] for _, device, _ in mine]
            same, apart = attributes["numa"] == others[0]["numa"], all(attributes["rail"] != o["rail"] for o in others)
            if len(mine) < 4 and {None: True, "match": same, "distinct": apart}[rule]:
                mine.append(item)
                set_aside.remove(item)
        requests = []
        for kind, _, need in mine:
            pool = pools[kind]
            if "selectors" in features and rng.random() < 0.3:
                pool = [
                    device
                    for device in pool
                    if builder.attributes[device]["numa"] <= max(builder.attributes[p[1]]["numa"] for p in mine)
                ]
            options = [(1, pool, *need)]
            if "alternatives" in features and rng.random() < 0.4:
                other = rng.choice(set_aside or mine)
                options.insert(0, (rng.randint(1, 2), pools[other[0]], *other[2]))
            requests.append(options)
        builder.claim(*requests, match=["numa"] * (rule == "match"), distinct=["rail"] * (rule == "distinct"))
    return hardware, features
