from joiner.state import bucket
from tests.documents import all_types, deployment


def stored(loop):
    return bucket.read_catalog(loop.box.aws, loop.lambdas.settings.bucket)


def test_every_page_of_types_offerings_and_prices_is_read(loop):
    names = sorted(all_types())[:360]
    loop.start(refresh=False, types=names)

    with loop.recording() as calls:
        loop.box.tick("consolidate")

    catalog, mock_catalog = stored(loop), loop.box.account.catalog
    paged = (
        "ec2.DescribeInstanceTypes",
        "ec2.DescribeInstanceTypeOfferings",
        "ec2.DescribeSpotPriceHistory",
        "pricing.GetProducts",
    )
    assert all(calls.count(name) > 1 for name in paged)
    assert catalog.types == mock_catalog.types
    assert catalog.on_demand == {name: mock_catalog.price(name, "", "on-demand") for name in names}
    assert catalog.price(names[-1], "us-east-1c", "spot") == mock_catalog.price(names[-1], "us-east-1c", "spot")


def test_a_launch_reads_the_cache_and_asks_for_no_types_or_prices(loop):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)

    with loop.recording() as calls:
        loop.box.tick("provision")

    assert len(loop.launched()) == 1
    assert not [call for call in calls if "InstanceType" in call or "Price" in call or "pricing" in call]
    assert loop.lambdas.metric("FormulaPrices")[-1] == 0


def test_a_failed_refresh_keeps_the_last_prices_and_is_tried_again_later(loop):
    loop.start()
    before = stored(loop)
    loop.clock.jump(13 * 3600)
    loop.time_out("pricing.GetProducts")

    loop.box.tick("consolidate", "consolidate")

    assert stored(loop).on_demand == before.on_demand
    assert stored(loop).fetched_at["on_demand"] == before.fetched_at["on_demand"]
    assert stored(loop).fetched_at["spot"] > before.fetched_at["spot"]
    assert loop.lambdas.metric("CatalogRefreshFailures") == [1]
    loop.clock.jump(301)
    loop.box.tick("consolidate")
    assert stored(loop).fetched_at["on_demand"] > before.fetched_at["on_demand"]


def test_with_no_catalogue_formula_prices_serve_and_a_metric_says_so(loop):
    loop.start(refresh=False)
    loop.submit(deployment("web", 1), pending=1)

    loop.box.tick("provision")

    assert len(loop.launched()) == 1
    assert loop.lambdas.metric("FormulaPrices") == [1]
    loop.box.tick("consolidate", "provision")
    assert loop.lambdas.metric("FormulaPrices")[-1] == 0


def test_a_corrupt_catalogue_is_fetched_again(loop):
    loop.start(refresh=False)
    loop.box.aws.call("s3", "put_object", Bucket=loop.lambdas.settings.bucket, Key="catalog.json.gz", Body=b"junk")

    loop.box.tick("consolidate")

    assert stored(loop).on_demand
