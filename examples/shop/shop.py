"""A shop whose front page learns which two products to show in each weather.

python shop.py bandit.toml [PORT]
"""

import sys
from datetime import UTC, datetime

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from bandit_worker import Config, Impression, Selector

PRODUCTS = {
    "umbrella": {"department": "outdoors", "price": 25},
    "sunglasses": {"department": "outdoors", "price": 30},
    "scarf": {"department": "clothes", "price": 40},
    "gloves": {"department": "clothes", "price": 15},
    "teapot": {"department": "home", "price": 20},
}
PICTURES = {"umbrella": "☂️", "sunglasses": "🕶️", "scarf": "🧣", "gloves": "🧤", "teapot": "🫖"}
WEATHERS = ("sun", "rain", "snow")
MOST_REMEMBERED = 10_000
HEAD = """<!doctype html><html lang="en"><title>Shop</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="stylesheet" href="/style.css"><link rel="icon" href="data:,">"""
STYLE = """
body { font: 18px/1.4 system-ui, sans-serif; max-width: 36em; margin: 1em auto; padding: 0 1em }
nav, .products { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr); gap: 0.6em }
nav a, .product { padding: 0.6em; border: 1px solid #bbb; border-radius: 8px; text-align: center }
a { color: inherit; text-decoration: none }
[aria-current] { background: #223; color: #fff }
.picture { display: block; font-size: 3em }
small { display: block; color: #666 }
"""

config = Config.load(sys.argv[1])
selector = Selector.connect(config, wait_s=0)
# The handlers are coroutines on one thread, so this needs no lock.
unclicked: dict[str, Impression] = {}


def send_click(impression_id: str, product: str) -> str:
    """Says what became of it. Only the worker can know whether a queued click is counted."""
    shown = unclicked.get(impression_id)
    if shown is None or shown.arm != product:
        return "No click was sent: this link was used already, or the shop has no record of showing it."
    if datetime.now(UTC) - shown.timestamp > config.experiments["front-page"].attribution_window:
        return "No click was sent: it came after the attribution window."
    if not selector.reward(impression_id):
        return "No click was sent: the queue for Kafka is full."
    del unclicked[impression_id]
    if any(selector.connection.failures.values()):
        return "Your click is waiting in the shop, since Kafka is not taking events."
    return "Your click was queued for Kafka."


def page(weather: str | None, body: str) -> HTMLResponse:
    links = "".join(
        f'<a href="/?weather={each}" {"aria-current=page" * (each == weather)}>{each}</a>'
        for each in WEATHERS
    )
    return HTMLResponse(f"{HEAD}<nav>{links}</nav>{body}", headers={"Cache-Control": "no-store"})


def label(product: str) -> str:
    return f'<span class="picture">{PICTURES[product]}</span>{product} ${PRODUCTS[product]["price"]}'


async def front_page(request: Request) -> HTMLResponse:
    if (weather := request.query_params.get("weather", "sun")) not in WEATHERS:
        raise HTTPException(404)
    slate = selector.select_slate("front-page", 2, context={"weather": weather}, eligible=PRODUCTS)
    if selector.send(slate):
        unclicked.update((shown.impression_id, shown) for shown in slate)
    while len(unclicked) > MOST_REMEMBERED:
        del unclicked[next(iter(unclicked))]
    links = "".join(
        f'<a class="product" href="/products/{shown.arm}?from_impression={shown.impression_id}">'
        f"{label(shown.arm)}<small>had a {shown.propensity:.0%} chance of this place</small></a>"
        for shown in slate
    )
    return page(weather, f'<h1>For {weather}</h1><div class="products">{links}</div>')


async def product_page(request: Request) -> HTMLResponse:
    if (product := request.path_params["name"]) not in PRODUCTS:
        raise HTTPException(404)
    impression_id = request.query_params.get("from_impression")
    outcome = send_click(impression_id, product) if impression_id else ""
    return page(None, f"<h1>{label(product)}</h1><p>{outcome}</p>")


async def style(_request: Request) -> Response:
    return Response(STYLE, media_type="text/css")


app = Starlette(
    routes=[Route("/", front_page), Route("/products/{name}", product_page), Route("/style.css", style)]
)

if __name__ == "__main__":
    with selector:
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]) if len(sys.argv) > 2 else 8000)
