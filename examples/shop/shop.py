"""A shop whose front page learns which two products to show in each weather.

python shop.py bandit.toml [PORT]
"""

import sys
from html import escape
from typing import Literal

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import HTMLResponse, Response

from bandit_worker import Selector

PRODUCTS = {"umbrella": "☂", "sunglasses": "🕶", "scarf": "🧣", "teapot": "🫖"}
STYLE = """
body { font: 18px system-ui; max-width: 36em; margin: 3em auto }
.product { display: inline-block; margin: 1em 1em 0 0; padding: 1.5em; border: 1px solid #ccc }
small { display: block; color: #666 }
"""

app = FastAPI()
selector = Selector.connect(sys.argv[1])


def page(body: str) -> HTMLResponse:
    weathers = " ".join(f'<a href="/?weather={each}">{each}</a>' for each in ("sun", "rain", "snow"))
    head = '<!doctype html><title>Shop</title><link rel="stylesheet" href="/style.css">'
    return HTMLResponse(f"{head}<p>Weather: {weathers}</p>{body}", headers={"Cache-Control": "no-store"})


@app.get("/")
def front_page(weather: Literal["sun", "rain", "snow"] = "sun") -> HTMLResponse:
    slate = selector.select_slate("front-page", 2, context={"weather": weather})
    selector.send(slate)
    links = [
        f'<a class="product" href="/products/{escape(shown.arm)}?from_impression={shown.impression_id}">'
        f"{PRODUCTS.get(shown.arm, '')} {escape(shown.arm)}"
        f"<small>shown here {shown.propensity:.0%} of the time</small></a>"
        for shown in slate
    ]
    return page(f"<h1>For {weather}</h1>{''.join(links)}")


@app.get("/products/{name}")
def product_page(name: str, from_impression: str = "") -> HTMLResponse:
    if name not in PRODUCTS:
        raise HTTPException(404)
    if from_impression:
        selector.reward(from_impression[:64])
    return page(f"<h1>{PRODUCTS[name]} {name}</h1><p>Your click has been counted.</p>")


@app.get("/style.css")
def style() -> Response:
    return Response(STYLE, media_type="text/css")


if __name__ == "__main__":
    with selector:
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]) if len(sys.argv) > 2 else 8000)
