from tasks.reference import ROOT, pages

wanted = pages()
for page in set(ROOT.glob("docs/api/*.md")) - wanted.keys():
    page.unlink()
for page, text in wanted.items():
    page.parent.mkdir(exist_ok=True)
    page.write_text(text, "utf-8")
