FROM python:3.11-slim

WORKDIR /src
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --create-home --uid 1000 tierserve \
    && install -d -o tierserve /home/tierserve/.cache

USER tierserve
WORKDIR /home/tierserve
ENV TIERSERVE_HOST=0.0.0.0
EXPOSE 8080
ENTRYPOINT ["tierserve"]
CMD ["serve"]
