"""Who a browser is taken for."""

from playwright.sync_api import expect


def test_a_link_signs_one_browser_in_until_it_signs_out(pool, open_page):
    url = pool.json("web")["url"]

    page = open_page(url)
    expect(page.locator("#viewer")).to_have_text(pool.client.server()["user"])
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
    expect(open_page(url, refusals=[401]).get_by_role("alert")).to_contain_text("has been used")

    page.get_by_role("button", name="Sign out").click()

    expect(page.get_by_role("heading", name="Sign in from a terminal")).to_be_visible()
    assert (page.context.cookies(), pool.client.tokens()) == ([], [])
