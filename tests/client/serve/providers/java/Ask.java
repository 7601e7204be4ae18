import com.fasterxml.jackson.databind.ObjectMapper;
import com.google.common.collect.ImmutableList;
import com.google.common.collect.ImmutableMap;
import dev.openfeature.contrib.providers.ofrep.OfrepProvider;
import dev.openfeature.contrib.providers.ofrep.OfrepProviderOptions;
import dev.openfeature.sdk.MutableContext;
import dev.openfeature.sdk.MutableStructure;
import dev.openfeature.sdk.OpenFeatureAPI;
import dev.openfeature.sdk.Value;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.Arrays;
import java.util.List;

public class Ask {
  static MutableContext user() {
    return new MutableContext("java").add("side", "a").add("plan", new MutableStructure().add("name", "free"));
  }

  public static void main(String[] args) throws Exception {
    String url = args[0], bearer = "Bearer " + args[1], oddKey = args[2];
    var headers = ImmutableMap.of("Authorization", ImmutableList.of(bearer));
    var api = OpenFeatureAPI.getInstance();
    api.setProviderAndWait(
        OfrepProvider.constructProvider(OfrepProviderOptions.builder().baseUrl(url).headers(headers).build()));
    var client = api.getClient();

    for (var each : List.of(
        client.getStringDetails("banner", "default", user().add("eligible", List.of(new Value("b")))),
        client.getBooleanDetails("dark", false, user()),
        client.getIntegerDetails("size", 0, user()),
        client.getStringDetails(oddKey, "default", user()),
        client.getStringDetails("unknown", "default", user()),
        client.getStringDetails("checkout", "default"))) {
      var metadata = each.getFlagMetadata().asUnmodifiableMap();
      var line = Arrays.asList(each.getValue(), each.getVariant(), each.getErrorCode(), metadata);
      System.out.println(new ObjectMapper().writeValueAsString(line));
    }

    // With its defaults, Java's own client offers to upgrade a POST to HTTP/2.
    var post = HttpRequest.newBuilder(URI.create(url + "/decide"))
        .headers("Authorization", bearer, "Content-Type", "application/json")
        .POST(HttpRequest.BodyPublishers.ofString("{\"experiment\": \"banner\", \"eligible\": [\"b\"]}"));
    System.out.println(HttpClient.newHttpClient().send(post.build(), HttpResponse.BodyHandlers.ofString()).body());
    api.shutdown();
  }
}
